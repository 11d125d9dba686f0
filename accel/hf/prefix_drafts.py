"""Drafts from the same RRQ checkpoint, read at fewer bits."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from accel.hf.cache import CACHE_KEYWORD
from accel.hf.forward import forward_ragged
from accel.hf.model import new_cache
from accel.hf.runtime import runtime_of
from drafters.base import DeviceDrafts, Noise, Request
from drafters.methods.base import Guess, greedy
from kvcache.quantization.codecs import MAX_DECODE_TOKENS
from quant.transfers import upload

DRAFTS = 4
# Each token costs most of a pass, so on a CPU a draft ends once its probability falls below this.
MIN_CHANCE = 0.5


class PrefixDrafter:
    """`model` is the low-bit copy. It has its own exact cache, and drafts all rows in each pass."""

    def __init__(self, model: Any) -> None:
        self._model, self._cache = model, new_cache(model)
        # Each row's tokens in the cache, in the cache's order, but for those of `_last`.
        self._stored: dict[int, list[int]] = {}
        self._last: DeviceDrafts | None = None

    def forget(self, row: int) -> None:
        if row in self._stored:
            self._count_last()
            self._select([other for other in self._stored if other != row])

    @torch.no_grad()
    def propose(self, requests: Mapping[int, Request]) -> DeviceDrafts:
        blocks, device = self._catch_up(requests), self._model.device
        # Rows go in the cache's order.
        batch = {row: requests[row] for row in self._stored if row in requests}
        lengths = {row: min(DRAFTS, request.limit) for row, request in batch.items()}
        slots, lines = max(lengths.values()), {row: line for line, row in enumerate(batch)}
        tokens = torch.zeros(len(batch), slots, dtype=torch.long, device=device)
        confidences = torch.zeros(len(batch), slots, device=device)
        for slot in range(slots):
            if not (active := [row for row in batch if slot < lengths[row]]):
                break
            if slot:
                blocks = {row: [-lines[row] * slots - slot] for row in active}
            logits = self._last_logits(blocks, tokens.flatten())[:, None].float()
            ahead = [_from_slot(batch[row], slot) for row in active]
            noise = Noise.of(ahead, 1, device)
            columns = noise.choose(logits, None, 0) if noise else greedy(logits, logits, 0)
            at = upload([lines[row] for row in active], device)
            tokens[at, slot] = columns[:, 0]
            confidences[at, slot] = Guess(columns, logits, columns).confidences()[:, 0]
            if tokens.is_cpu:
                chances = confidences[:, : slot + 1].prod(1).tolist()
                lengths |= {row: slot + 1 for row in active if chances[lines[row]] < MIN_CHANCE}
        self._last = DeviceDrafts(lengths, tokens, confidences)
        return self._last

    def _catch_up(self, requests: Mapping[int, Request]) -> dict[int, Sequence[int]]:
        """Makes the cache agree with the contexts. Returns what each row must still read."""
        self._count_last()
        if new := [row for row in requests if row not in self._stored]:
            self._select([*self._stored, *new])
        fresh = {}
        for row, (context, _, _) in requests.items():
            stored = self._stored[row]
            # Only the last draft can differ from the context, whose last token is read again.
            kept, most = max(0, len(stored) - DRAFTS), min(len(stored), len(context) - 1)
            while kept < most and stored[kept] == context[kept]:
                kept += 1
            del stored[kept:]
            fresh[row] = context[kept:]
        if self._cache.store.lengths:
            self._cache.truncate([*map(len, self._stored.values())])
        if long := {row: own[:-1] for row, own in fresh.items() if len(own) > MAX_DECODE_TOKENS}:
            self._prefill(long)
        for row, own in fresh.items():
            self._stored[row] += own
        return {row: own[-1:] if row in long else own for row, own in fresh.items()}

    def _count_last(self) -> None:
        """The host has read the last drafts by now. Each one's final token was never an input."""
        for row, draft in self._last.items() if self._last else ():
            self._stored[row] += draft.tokens[:-1]
        self._last = None

    def _select(self, rows: Sequence[int]) -> None:
        """A new row starts as a copy of the first, which `_catch_up` empties."""
        old = {row: sequence for sequence, row in enumerate(self._stored)}
        if rows:
            self._cache.batch_select_indices([old.get(row, 0) for row in rows])
        else:
            self._cache.reset()
        self._stored = {row: self._stored.get(row, []) for row in rows}

    def _prefill(self, blocks: Mapping[int, Sequence[int]]) -> None:
        size = (3, len(self._stored), max(map(len, blocks.values())))
        ids, positions, mask = padded = torch.zeros(size, dtype=torch.long)
        for sequence, (row, stored) in enumerate(self._stored.items()):
            if count := len(blocks.get(row, ())):
                ids[sequence, -count:], mask[sequence, -count:] = torch.tensor(blocks[row]), 1
                positions[sequence, -count:] = torch.arange(len(stored), len(stored) + count)
        ids, positions = upload(padded[:2], self._model.device)
        inputs = {"attention_mask": mask, "position_ids": positions, CACHE_KEYWORD: self._cache}
        runtime_of(self._model).body(input_ids=ids, accel_is_prompt=True, **inputs)

    def _last_logits(
        self, blocks: Mapping[int, Sequence[int]], futures: torch.Tensor
    ) -> torch.Tensor:
        """`[blocks, vocabulary]`, in the cache's order."""
        rows = [blocks.get(row, ()) for row in self._stored]
        ends = itertools.accumulate(len(row) for row in rows if row)
        lasts = upload([end - 1 for end in ends], futures.device)
        starts = self._cache.store.lengths or [0] * len(rows)
        output = forward_ragged(
            self._model, self._cache, rows, starts, futures=futures, logits_to_keep=lasts
        )
        logits: torch.Tensor = output.logits[0]
        # Some models ignore `logits_to_keep`.
        return logits if len(logits) == len(lasts) else logits[lasts]


def _from_slot(request: Request, slot: int) -> Request:
    pick = request.pick and request.pick._replace(step=request.pick.step + slot)
    return request._replace(pick=pick)
