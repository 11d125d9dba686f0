"""Drafts from the same RRQ checkpoint, read at fewer bits."""

from collections.abc import Mapping
from typing import Any

import torch

from accel.hf.cache import CACHE_KEYWORD, PagedCache
from accel.hf.model import new_cache
from drafters.base import Draft, Request

DRAFTS = 4
# Each token costs most of a pass, so a draft ends once its probability falls below this.
MIN_CHANCE = 0.5


class PrefixDrafter:
    """`model` is the low-bit copy. Each row has its own exact cache for it."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._rows: dict[int, tuple[PagedCache, list[int]]] = {}

    def forget(self, row: int) -> None:
        self._rows.pop(row, None)

    @torch.no_grad()
    def propose(self, requests: Mapping[int, Request]) -> dict[int, Draft]:
        return {row: self._draft(row, request) for row, request in requests.items()}

    def _draft(self, row: int, request: Request) -> Draft:
        cache, stored = self._rows.setdefault(row, (new_cache(self._model), []))
        context = request.context
        # Only the last draft can differ from the context, whose last token is always read again.
        kept, most = max(0, len(stored) - DRAFTS), min(len(stored), len(context) - 1)
        while kept < most and stored[kept] == context[kept]:
            kept += 1
        if kept < len(stored):
            cache.crop(kept - len(stored))
            del stored[kept:]
        fresh, tokens, confidences, chance = list(context[kept:]), [], [], 1.0
        for slot in range(min(DRAFTS, request.limit)):
            ids = torch.tensor([fresh], device=self._model.device)
            output = self._model(ids, logits_to_keep=1, **{CACHE_KEYWORD: cache})
            logits = output.logits[0, 0].float()
            stored += fresh
            tokens.append(request.pick(slot, logits) if request.pick else int(logits.argmax()))
            confidences.append(float(logits.softmax(0)[tokens[-1]].nan_to_num()))
            if (chance := chance * confidences[-1]) < MIN_CHANCE:
                break
            fresh = tokens[-1:]
        return Draft(tokens, confidences)
