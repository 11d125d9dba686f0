"""Tracks the running requests' tokens, and asks the controller for their drafts."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel

from accel.runtime.draft_sources import draft_limit
from drafters.base import Request, Source
from drafters.control.controller import Controller
from drafters.control.estimates import Estimates


class Drafting:
    """Requests are keyed by their row in the request pool.

    The controller's choices depend on timing, so the first rank drafts for all.
    """

    def __init__(
        self, sources: Mapping[str, Source], width: int, context: int, evicts: bool, is_gpu: bool
    ) -> None:
        # A round reads its drafts and then its tokens, so the host's clock times both.
        self.controller = Controller(sources, Estimates(), is_gpu=is_gpu)
        self._width, self._context, self._evicts = width, context, evicts
        self._ranks = get_parallel().tp_group
        # Under the overlap scheduler, a request's own `output_ids` lag behind by one round.
        self._texts: dict[int, list[int]] = {}

    def restart(self, requests: Sequence[Any]) -> None:
        """Reset the rows of requests being prefilled, since other requests may have used them."""
        self.keep_only(self._texts.keys() - set(rows_of(requests)))

    def keep_only(self, rows: Collection[int]) -> None:
        for row in self._texts.keys() - rows:
            del self._texts[row]
            self.controller.forget(row)

    def observe(
        self,
        requests: Sequence[Any],
        starts: Sequence[int],
        committed: Sequence[int],
        features: torch.Tensor | None,
        counts: Sequence[int],
    ) -> None:
        """Send the committed tokens' hidden states to the drafter.

        `features` is `[tokens, aux_layers * hidden]`, with `counts` tokens per request, starting at
        positions `starts`. The first `committed` of them are sent.
        """
        if (reader := self.controller.reader) and features is not None:
            # A CUDA graph overwrites its output buffer on the next replay.
            parts = features.clone().unflatten(1, (len(reader.layer_ids), -1)).split(list(counts))
            for row, start, count, part in zip(
                rows_of(requests), starts, committed, parts, strict=True
            ):
                reader.observe(row, start, part[:count])

    def plan(
        self, requests: Sequence[Any], lengths: Sequence[int], latest: Sequence[int]
    ) -> list[Sequence[int]]:
        """Each request's draft, given its cached length and its latest, uncached token."""
        drafts = self._plan(requests, lengths, latest) if self._ranks.is_first_rank else None
        return list(self._ranks.broadcast_object(drafts))

    def learn(self, requests: Sequence[Any], written: Sequence[list[int]], ended: float) -> None:
        if self._ranks.is_first_rank:
            by_row = dict(zip(rows_of(requests), written, strict=True))
            self.controller.learn(by_row, ended)
            for row, tokens in by_row.items():
                self._texts[row] += tokens

    def _plan(
        self, requests: Sequence[Any], lengths: Sequence[int], latest: Sequence[int]
    ) -> list[Sequence[int]]:
        rows, asked = rows_of(requests), {}
        self.keep_only(rows)
        for row, request, length, token in zip(rows, requests, lengths, latest, strict=True):
            if row not in self._texts:
                known = [*request.origin_input_ids, *request.output_ids]
                self._texts[row] = [*known[:length], token]
            end = len(request.origin_input_ids) + request.sampling_params.max_new_tokens
            # Leave room for the latest token, which is not cached yet, and for the bonus token.
            room = min(end, self._context) - length - 2
            limit = draft_limit(self._width, room, length if self._evicts else None)
            # SGLang's sampling noise is not known yet, so the likeliest token is the best guess.
            asked[row] = Request(self._texts[row], limit, None)
        drafts = self.controller.plan(asked)
        return [drafts[row] for row in rows]


def rows_of(requests: Sequence[Any]) -> list[int]:
    return [request.kv.req_pool_idx for request in requests]
