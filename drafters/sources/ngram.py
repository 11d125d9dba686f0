"""Trees from what has followed the latest tokens, which need no training.

It counts the continuations of the request's suffixes, as in SuffixDecoding (arXiv 2411.04975), and
keeps the model's likeliest tokens from every verified slot, as in Token Recycling
(arXiv 2408.08696). A table adds what the model says in general.
"""

from array import array
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from drafters.base import Children, Pick, Request
from drafters.ngram import counts
from drafters.ngram.counts import OWN, SHARED, TEXT, Counts
from drafters.ngram.entries import CELLS, CERTAIN, CHANCE_BITS, CONTEXT_TOKENS, NO_TOKEN
from drafters.verify import Tree

REQUEST_BYTES, SHARED_BYTES = 2 << 20, 16 << 20
# Only the end of a long prompt is counted, which fills under half of a request's entries. Lookup
# finds long matches in the rest.
PROMPT_TOKENS = 4096
# Under sampling, what the many unlisted tokens gain from their noise at temperature 1.
REST_GAIN = 4.0
_PADDING = (NO_TOKEN,) * CONTEXT_TOKENS

Context = tuple[int, ...]


def shared_entries() -> np.ndarray:
    """What the drafters of several batches, and all their rows, can learn into."""
    return counts.new_entries(SHARED_BYTES)


class Ngrams:
    """Without `shared` entries, no row's text has any effect on another's drafts."""

    def __init__(self, table: np.ndarray | None = None, shared: np.ndarray | None = None) -> None:
        self._table, self._shared = table, shared
        self._rows: dict[int, _Row] = {}

    def propose(self, requests: Mapping[int, Request]) -> dict[int, "_Row"]:
        for row, request in requests.items():
            if row not in self._rows:
                own = counts.new_entries(REQUEST_BYTES)
                self._rows[row] = _Row(Counts(own, self._shared, self._table))
            self._rows[row].catch_up(request)
        return {row: self._rows[row] for row in requests}

    def forget(self, row: int) -> None:
        self._rows.pop(row, None)

    def digest(self, logits: torch.Tensor) -> torch.Tensor:
        return counts.digest(logits)

    def recycle(self, row: int, before: Sequence[int], tree: Tree, digests: np.ndarray) -> None:
        if (state := self._rows.get(row)) is None:
            return
        contexts = [_context(before, len(before))]
        for token, parent in zip(*tree, strict=True):
            contexts.append((*contexts[parent][1:], token))
        joined = array("i", sum(contexts, ()))
        for kind in (OWN, SHARED):
            state.counts.add(kind, joined, digests)


class _Row:
    """It is the row's `Proposal` until the next round."""

    def __init__(self, known: Counts) -> None:
        self.counts, self._seen = known, 1
        self._context: Context = _PADDING
        self._pick: Pick | None = None

    def catch_up(self, request: Request) -> None:
        text, _, self._pick = request
        first = max(self._seen, len(text) - PROMPT_TOKENS)
        context, joined = _context(text, first), array("i")
        for token in (fresh := text[first:]):
            joined.extend(context)
            context = (*context[1:], token)
        if fresh:
            cells = np.zeros((len(fresh), CELLS), np.int32)
            cells[:, 0] = [token << CHANCE_BITS | CERTAIN for token in fresh]
            self.counts.add(TEXT, joined, cells)
        self._context, self._seen = context, max(1, len(text))

    def children(self, path: Context) -> Children:
        found = self.counts.predict((self._context + path)[-CONTEXT_TOKENS:])
        if not (found and self._pick) or (draws := self._pick.draws(len(path))) is None:
            return found
        # The target takes the token whose probability is largest over its draw.
        power = self._pick.temperature
        tilted = [
            chance / max(float(draws[token]), 1e-3) ** min(power, 2) for token, chance in found
        ]
        total = sum(tilted) + (1 - sum(chance for _, chance in found)) * REST_GAIN ** min(power, 2)
        return [(token, own / total) for (token, _), own in zip(found, tilted, strict=True)]


def _context(text: Sequence[int], end: int) -> Context:
    return (*_PADDING, *text[max(0, end - CONTEXT_TOKENS) : end])[-CONTEXT_TOKENS:]
