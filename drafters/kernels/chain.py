"""A block's greedy tokens under a Markov head, in one native call.

Its reference is `Chooser.chain`, which also samples and runs on a GPU.
"""

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from drafters.base import Draft
from drafters.kernels.weights import FastMLP
from quant import native
from quant.kernels.norm import Norm
from quant.weights import Matrix, Weight


class _Descriptor(ctypes.Structure):
    _fields_ = (
        ("norm", Norm),
        *((name, ctypes.POINTER(Matrix)) for name in ("gate", "up", "down", "embedding", "head")),
        ("ids", native.Span),
        ("scale", ctypes.c_float),
    )


class _Chain(ctypes.Structure):
    _fields_ = (
        ("extra_ids", native.Span),
        ("extra_rows", native.Span),
        ("anchor", ctypes.c_int64),
        ("limit", ctypes.c_int64),
    )


_native_draft_tokens = native.function(
    "accel_draft_tokens",
    ctypes.c_int64,
    ctypes.POINTER(_Descriptor),
    ctypes.POINTER(_Chain),
    ctypes.c_int64,
    native.Span,
    ctypes.c_float,
    native.Span,
    native.Span,
)


@dataclass(frozen=True)
class MarkovHead(native.HasDescriptor):
    """`ids` `[n]` are the tokens of the first rows of `head`. `scale` is the embedding's."""

    mlp: FastMLP
    embedding: Weight
    head: Weight
    ids: torch.Tensor
    scale: float

    @functools.cached_property
    def descriptor(self) -> _Descriptor:
        norm, *matrices = (*self.mlp, self.embedding, self.head)
        pointers = [matrix.descriptor for matrix in matrices]
        return _Descriptor(
            norm.descriptor(), *pointers, native.span(self.ids, torch.long), self.scale
        )


class Chain(NamedTuple):
    """One row's request. `extra_ids` `[n]` may be drafted too, by `extra_rows` `[n, hidden]`."""

    extra_ids: torch.Tensor | None
    extra_rows: torch.Tensor | None
    anchor: int
    limit: int


def greedy_drafts(
    markov: MarkovHead, states: torch.Tensor, chains: Sequence[Chain], hopeless: float
) -> list[Draft]:
    """`states` is `[chains, slots, hidden]`. A draft ends once its chance is down to `hopeless`."""
    states, (count, slots, _) = states.contiguous(), states.shape
    tokens, confidences = (ctypes.c_int64 * (count * slots))(), (ctypes.c_float * (count * slots))()
    c_chains = [
        _Chain(native.span(ids, torch.long), native.span(rows), anchor, limit)
        for ids, rows, anchor, limit in chains
    ]
    _native_draft_tokens(
        native.BACKEND_IDS[native.cpu_backend()],
        markov.descriptor,
        (_Chain * count)(*c_chains),
        count,
        native.span(states),
        hopeless,
        *(native.Span(ctypes.addressof(out), ctypes.sizeof(out)) for out in (tokens, confidences)),
    )
    drafts = []
    for first in range(0, count * slots, slots):
        found = [token for token in tokens[first : first + slots] if token >= 0]
        drafts.append(Draft(found, confidences[first : first + len(found)]))
    return drafts
