"""Drafts from another model: a smaller one, or the same RRQ checkpoint read at fewer bits."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from accel.hf.cache import CACHE_KEYWORD, PagedCache
from accel.hf.forward import forward_ragged
from accel.hf.runtime import runtime_of
from accel.probe.configs import text_config
from drafters.base import DeviceDrafts, Prices, Request
from drafters.sources.steps import draft_in_steps
from kvcache.quantization.codecs import MAX_DECODE_TOKENS
from quant.transfers import upload

DRAFTS = 6
# Of a text that is too long to read, the model keeps this many first tokens and the last ones.
HEAD_TOKENS = 64


@dataclass
class _Row:
    """`stored` is the tokens in the cache. They lack `skipped` ones after the text's head."""

    stored: list[int] = field(default_factory=list)
    skipped: int = 0


class ModelDrafter:
    """`model` has its own cache, and drafts all rows in each pass.

    Args:
        vocabulary: the target's, which may be padded to another size.
        most_read: the most tokens of a row that it reads at once, such as of a prompt.
        most_held: the most that it holds for a row. Both default to the model's context.
        most_rows: further rows get no draft.
    """

    def __init__(
        self,
        model: Any,
        vocabulary: int,
        most_read: int | None = None,
        most_held: int | None = None,
        most_rows: int | None = None,
    ) -> None:
        runtime = runtime_of(model)
        self._model, self._cache, self._most_rows = model, runtime.empty_cache(), most_rows
        self._vocabulary = min(vocabulary, text_config(runtime.anatomy.config).vocab_size)
        context = runtime.model_spec.context
        self._most_held = min(most_held or context, context) - DRAFTS
        self._most_read = min(most_read or context, self._most_held * 3 // 4)
        # In the cache's order. The rows' `stored` lack the tokens of `_last`.
        self._rows: dict[int, _Row] = {}
        self._last: DeviceDrafts | None = None
        self.prices: Prices | None = None

    def forget(self, row: int) -> None:
        if row in self._rows:
            self._count_last()
            self._select([other for other in self._rows if other != row])

    @torch.no_grad()
    def propose(self, requests: Mapping[int, Request]) -> Mapping[int, Any]:
        self._count_last()
        new = [row for row in requests if row not in self._rows]
        if self._most_rows is not None:
            del new[self._most_rows - len(self._rows) :]
        if new:
            self._select([*self._rows, *new])
        if not (batch := {row: requests[row] for row in self._rows if row in requests}):
            return {}
        first, states = self._catch_up(batch), list[Any]()

        def step(slot: int, rows: Sequence[int], previous: torch.Tensor) -> torch.Tensor:
            blocks = {row: [~line] for line, row in enumerate(rows)} if slot else first
            logits = self._last_logits(blocks, previous)
            if not slot and self._cache.states:
                states.extend(self._cache.states.sequences)
            return logits

        sizes = (DRAFTS, self._vocabulary, self._model.device)
        self._last = draft_in_steps(batch, step, *sizes, self.prices)
        if self._cache.states:
            # A recurrent layer cannot undo several steps, so it goes back to before the draft.
            self._cache.states.sequences = states
            self._roll_back()
        return self._last

    def _catch_up(self, requests: Mapping[int, Request]) -> dict[int, Sequence[int]]:
        """Makes the cache agree with the contexts. Returns what each row must still read."""
        fresh = {row: self._unread(self._rows[row], r.context) for row, r in requests.items()}
        self._roll_back()
        if long := {row: own[:-1] for row, own in fresh.items() if len(own) > MAX_DECODE_TOKENS}:
            self._prefill(long)
        for row, own in fresh.items():
            self._rows[row].stored += own
        return {row: own[-1:] if row in long else own for row, own in fresh.items()}

    def _unread(self, row: _Row, context: Sequence[int]) -> list[int]:
        """Cuts `stored` back to what it shares with the context, and returns the rest."""
        # Only the last draft can differ from the context, whose last token is read again.
        stored, length = row.stored, len(context) - row.skipped
        kept, most = max(0, len(stored) - DRAFTS), min(len(stored), length - 1)
        while kept < most and stored[kept] == context[kept + row.skipped]:
            kept += 1
        rest = context[kept + row.skipped :]
        if len(rest) > self._most_read or length > self._most_held:
            head = min(HEAD_TOKENS, self._most_read // 4)
            kept, row.skipped = 0, max(0, len(context) - self._most_read)
            rest = [*context[:head], *context[head + row.skipped :]]
        del stored[kept:]
        return [token if token < self._vocabulary else 0 for token in rest]

    def _roll_back(self) -> None:
        if self._cache.store.lengths:
            self._cache.truncate([len(row.stored) for row in self._rows.values()])

    def _count_last(self) -> None:
        """The host has read the last drafts by now. Each one's final token was never an input."""
        for row, draft in self._last.items() if self._last and not self._cache.states else ():
            self._rows[row].stored += draft.tokens[:-1]
        self._last = None

    def _select(self, rows: Sequence[int]) -> None:
        select_rows(self._cache, list(self._rows), rows)
        self._rows = {row: self._rows.get(row) or _Row() for row in rows}

    def _prefill(self, blocks: Mapping[int, Sequence[int]]) -> None:
        size = (3, len(self._rows), max(map(len, blocks.values())))
        ids, positions, mask = padded = torch.zeros(size, dtype=torch.long)
        for sequence, (row, state) in enumerate(self._rows.items()):
            if count := len(blocks.get(row, ())):
                ids[sequence, -count:], mask[sequence, -count:] = torch.tensor(blocks[row]), 1
                positions[sequence, -count:] = torch.arange(count) + len(state.stored)
        ids, positions = upload(padded[:2], self._model.device)
        inputs = {"attention_mask": mask, "position_ids": positions, CACHE_KEYWORD: self._cache}
        runtime_of(self._model).body(input_ids=ids, accel_is_prompt=True, **inputs)

    def _last_logits(
        self, blocks: Mapping[int, Sequence[int]], futures: torch.Tensor
    ) -> torch.Tensor:
        """Float32 `[blocks, vocabulary]`, in the cache's order."""
        rows = [blocks.get(row, ()) for row in self._rows]
        ends = itertools.accumulate(len(row) for row in rows if row)
        lasts = upload([end - 1 for end in ends], futures.device)
        starts = self._cache.store.lengths or [0] * len(rows)
        output = forward_ragged(
            self._model, self._cache, rows, starts, futures=futures, logits_to_keep=lasts
        )
        logits: torch.Tensor = output.logits[0, :, : self._vocabulary].float()
        # Some models ignore `logits_to_keep`.
        return logits if len(logits) == len(lasts) else logits[lasts]


def select_rows(cache: PagedCache, old: Sequence[int], rows: Sequence[int]) -> None:
    """Gives a cache of the `old` rows these. A new one is a copy of the first, to be emptied."""
    sequences = {row: sequence for sequence, row in enumerate(old)}
    if rows:
        cache.batch_select_indices([sequences.get(row, 0) for row in rows])
    else:
        cache.reset()
