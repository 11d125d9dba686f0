"""The operators on entries, each with its reference. csrc/cpu/ngrams.cpp has the native ones.

A prediction mixes the entries of several patterns of context. Entries that grow are kept in a hash
table of a fixed size, where a new one replaces the rarest of four.
"""

import ctypes
from array import array
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from drafters.base import Children
from drafters.ngram.entries import (
    CELLS,
    CERTAIN,
    CHANCE_BITS,
    CONTEXT_TOKENS,
    COUNT_BITS,
    ENTRY,
    MAX_COUNT,
    keys_of,
)
from quant import native
from quant.native import Span

# What an entry has counted: the text's tokens, or the model's likeliest ones in this request, in
# all requests, or when the table was built.
TEXT, OWN, SHARED, TABLE = KINDS = range(4)
# Each kind's weight, by pattern. Those with a gap go on after a changed name or number. They were
# fitted on SmolLM2-360M's answers to 56 prompts of six kinds, none of them a benchmark's.
WEIGHTS = {
    0b000000: (0.0, 0.02, 0.02, 0.02),
    0b000001: (0.3, 0.65, 0.4, 0.3),
    0b000110: (0.18, 0.0, 0.0, 0.05),
    0b000101: (0.0, 0.0, 0.0, 0.1),
    0b000011: (2.0, 2.7, 0.6, 0.4),
    0b000111: (1.4, 3.4, 0.8, 0.5),
    0b001101: (3.7, 3.4, 0.0, 0.0),
    0b001111: (1.4, 2.0, 1.8, 1.4),
    0b111111: (16.0, 0.0, 0.0, 0.0),
}
# An entry's weight grows with the root of its count up to this, and it forgets at one over that.
FULL_COUNT, MEMORY = 16, 8
WAYS = 4
# The likeliest token is wanted more than the distribution.
TEMPERATURE = 0.7

_PATTERNS = np.array([*WEIGHTS], np.int32)
_WEIGHTS = np.array([*zip(*WEIGHTS.values(), strict=True)], np.float32)
_NONE = np.zeros(0, ENTRY)


class _Descriptor(ctypes.Structure):
    _fields_ = tuple((name, Span) for name in ("own", "shared", "table", "patterns", "weights"))


_Pointer = ctypes.POINTER(_Descriptor)
_native_digest = native.function("accel_ngram_digest", Span, ctypes.c_float, Span)
_native_add = native.function("accel_ngram_add", _Pointer, ctypes.c_int64, Span, Span)
_native_predict = native.function("accel_ngram_predict", _Pointer, Span, Span, Span)


def new_entries(nbytes: int) -> np.ndarray:
    """An empty hash table. It takes memory only as it fills."""
    return np.zeros(nbytes // ENTRY.itemsize // WAYS * WAYS, ENTRY)


def digest(logits: torch.Tensor) -> torch.Tensor:
    """The cells, int32 `[n, 6]`, of `logits` `[n, vocabulary]`. It does not wait for a GPU."""
    if native.backend_for(logits) != native.REFERENCE:
        logits, cells = (
            logits.float().contiguous(),
            torch.empty(len(logits), CELLS, dtype=torch.int32, device="cpu"),
        )
        _native_digest(native.span(logits), TEMPERATURE, native.span(cells, torch.int32))
        return cells
    best, tokens = logits.topk(min(CELLS, logits.shape[1]))
    return cells_of(tokens, best)


def cells_of(tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """Int32 `[n, 6]`, for up to six top `tokens` and their `logits`, both `[n, k]`."""
    chances = ((logits.float() / TEMPERATURE).softmax(1).nan_to_num() * CERTAIN).int()
    cells = (tokens.int() * (CERTAIN + 1) + chances) * (chances > 0)
    return torch.nn.functional.pad(cells, (0, CELLS - cells.shape[1]))


class Counts:
    """One request's `own` entries, with those that it shares and a sorted table."""

    def __init__(
        self, own: np.ndarray, shared: np.ndarray | None = None, table: np.ndarray | None = None
    ) -> None:
        self._stores = [own, own, *(_NONE if x is None else x for x in (shared, table))]
        self._is_native = native.cpu_backend() != native.REFERENCE
        parts = (*self._stores[OWN:], _PATTERNS, _WEIGHTS)
        self._descriptor = _Descriptor(*map(native.span_of, parts))
        # Making a C array takes longer than a prediction.
        self._context = (ctypes.c_int32 * CONTEXT_TOKENS)()
        self._tokens, self._chances = (ctypes.c_int32 * CELLS)(), (ctypes.c_float * CELLS)()
        self._spans = [native.span_of(x) for x in (self._context, self._tokens, self._chances)]

    def add(self, kind: int, contexts: "array[int]", cells: np.ndarray) -> None:
        """Counts int32 `cells` `[n, 6]` after n contexts, which lie end to end."""
        if not len(entries := self._stores[kind]):
            return
        rows = np.frombuffer(contexts, np.int32).reshape(len(cells), -1)
        if self._is_native:
            _native_add(self._descriptor, kind, native.span_of(rows), native.span_of(cells))
            return
        keys = [keys_of(rows, p, kind == TEXT).tolist() for p in WEIGHTS if WEIGHTS[p][kind]]
        for own, *context_keys in zip(cells.tolist(), *keys, strict=True):
            for key in context_keys:
                _add(entries, key, own)

    def predict(self, context: Sequence[int]) -> Children:
        """The six likeliest tokens after a context, and their probabilities."""
        if self._is_native:
            self._context[:] = [*context]
            _native_predict(self._descriptor, *self._spans)
            return [pair for pair in zip(self._tokens[:], self._chances[:], strict=True) if pair[1]]
        scores, total = dict[int, float](), 1.0
        for kind, entries in enumerate(self._stores):
            for pattern in (p for p in WEIGHTS if WEIGHTS[p][kind] and len(entries)):
                key = int(keys_of(np.array([context]), pattern, kind == TEXT)[0])
                head, cells = entries[_place(entries, key, kind == TABLE)].item()
                if head >> COUNT_BITS == key:
                    weight = WEIGHTS[pattern][kind] * min(head & MAX_COUNT, FULL_COUNT) ** 0.5
                    total += weight
                    for token, chance in _unpacked(cells).items():
                        scores[token] = scores.get(token, 0) + weight * chance / CERTAIN
        best = sorted(scores, key=lambda token: (-scores[token], token))[:CELLS]
        return [(token, scores[token] / total) for token in best]


def _place(entries: np.ndarray, key: int, is_sorted: bool) -> int:
    """Where the key is, if it is there. In a hash table, else the entry that it would replace."""
    if is_sorted:
        at = entries["head"].searchsorted(np.uint64(key << COUNT_BITS))
        return min(int(at), len(entries) - 1)
    first = key % (len(entries) // WAYS) * WAYS
    heads = entries["head"][first : first + WAYS].tolist()
    ranks = [-1 if head >> COUNT_BITS == key else head & MAX_COUNT for head in heads]
    return first + ranks.index(min(ranks))


def _add(entries: np.ndarray, key: int, cells: Sequence[int]) -> None:
    head, old = entries[at := _place(entries, key, False)].item()
    count = head & MAX_COUNT if head >> COUNT_BITS == key else 0
    share = min(count + 1, MEMORY)
    sums = Counter({token: chance * (share - 1) for token, chance in _unpacked(old).items()})
    sums.update(_unpacked(cells))
    best = sorted(((total // share, token) for token, total in sums.items()), reverse=True)
    kept = [token << CHANCE_BITS | chance for chance, token in best if chance]
    entries[at] = key << COUNT_BITS | min(count + 1, FULL_COUNT), [*kept, *[0] * CELLS][:CELLS]


def _unpacked(cells: Sequence[int]) -> dict[int, int]:
    return {int(cell) >> CHANCE_BITS: int(cell) & CERTAIN for cell in cells if cell & CERTAIN}
