"""Follows the running requests' text, and asks the controller for their drafts."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel

from accel.options import LOOKUP
from drafters.controller import Controller, Experience
from drafters.interface import Request
from drafters.lookup import Lookup


class Drafting:
    """Requests go by their rows. The controller reads a clock, so one rank decides for all."""

    def __init__(self, width: int, context: int) -> None:
        self.controller = Controller({LOOKUP: Lookup}, Experience())
        self._width, self._context = width, context
        self._ranks = get_parallel().tp_group
        # Under the overlap scheduler, a request's own `output_ids` lag behind by one round.
        self._texts: dict[int, list[int]] = {}

    def restart(self, requests: Sequence[Any]) -> None:
        """These requests are being prefilled, so their rows may have held others."""
        self.keep_only(self._texts.keys() - set(_rows(requests)))

    def keep_only(self, rows: Collection[int]) -> None:
        for row in self._texts.keys() - rows:
            del self._texts[row]
            self.controller.forget(row)

    def plan(
        self, requests: Sequence[Any], lengths: Sequence[int], latest: Sequence[int]
    ) -> list[Sequence[int]]:
        """Each request's draft, given its stored tokens' number and the token after them."""
        drafts = self._plan(requests, lengths, latest) if self._ranks.is_first_rank else None
        return list(self._ranks.broadcast_object(drafts))

    def learn(self, requests: Sequence[Any], written: Sequence[list[int]], ended: float) -> None:
        if self._ranks.is_first_rank:
            by_row = dict(zip(_rows(requests), written, strict=True))
            self.controller.learn(by_row, ended)
            for row, tokens in by_row.items():
                self._texts[row] += tokens

    def _plan(
        self, requests: Sequence[Any], lengths: Sequence[int], latest: Sequence[int]
    ) -> list[Sequence[int]]:
        rows, asked = _rows(requests), {}
        self.keep_only(rows)
        for row, request, length, token in zip(rows, requests, lengths, latest, strict=True):
            if row not in self._texts:
                self._texts[row] = [
                    *[*request.origin_input_ids, *request.output_ids][:length],
                    token,
                ]
            end = len(request.origin_input_ids) + request.sampling_params.max_new_tokens
            # A round writes one token more than it drafts, after the one that is not stored yet.
            room = min(end, self._context) - length - 2
            asked[row] = Request(self._texts[row], max(0, min(room, self._width - 1)), _likeliest)
        drafts = self.controller.plan(asked)
        return [drafts[row] for row in rows]


def _rows(requests: Sequence[Any]) -> list[int]:
    return [request.kv.req_pool_idx for request in requests]


def _likeliest(slot: int, logits: torch.Tensor) -> int:
    """SGLang draws its noise afresh, and then the likeliest token is the best guess."""
    return int(logits.argmax())
