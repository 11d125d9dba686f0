"""A node's likeliest children under a Markov head, in one native call.

Its reference is `Chooser.chain`, which follows the best child, and also runs on a GPU.
"""

import ctypes
import functools
from dataclasses import dataclass

import torch

from drafters.base import Children, Request
from drafters.kernels.weights import FastMLP
from quant import native
from quant.kernels.norm import Norm
from quant.weights import Matrix, Weight

CHILDREN = 6


class _Descriptor(ctypes.Structure):
    _fields_ = (
        ("norm", Norm),
        *((name, ctypes.POINTER(Matrix)) for name in ("gate", "up", "down", "embedding", "head")),
        ("ids", native.Span),
        ("scale", ctypes.c_float),
    )


_native_children = native.function(
    "accel_markov_children",
    ctypes.c_int64,
    ctypes.POINTER(_Descriptor),
    *[native.Span] * 3,
    *[ctypes.c_int64] * 2,
    native.Span,
    ctypes.c_float,
    *[native.Span] * 2,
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


class MarkovTree:
    """One row's `Proposal`. A slot's children depend only on their parent's token.

    Args:
        states: `[slots, hidden]`.
        extra_ids: `[n]`, which may be drafted too, by the head's `extra_rows` `[n, hidden]`.
    """

    def __init__(
        self,
        head: MarkovHead,
        states: torch.Tensor,
        request: Request,
        extra_ids: torch.Tensor | None,
        extra_rows: torch.Tensor | None,
    ) -> None:
        self._head, self._slots = head, len(states)
        self._anchor, self._pick = request.context[-1], request.pick
        self._tensors = (states.contiguous(), extra_ids, extra_rows)
        self._spans = [*map(native.span, self._tensors, (torch.float32, torch.long, torch.float32))]
        self._known: dict[tuple[int, int], Children] = {}

    def children(self, path: tuple[int, ...]) -> Children:
        if len(path) >= self._slots:
            return ()
        if (key := (len(path), path[-1] if path else self._anchor)) not in self._known:
            tokens, chances = (ctypes.c_int64 * CHILDREN)(), (ctypes.c_float * CHILDREN)()
            backend = native.BACKEND_IDS[native.cpu_backend()]
            outs = native.span_of(tokens), native.span_of(chances)
            noise = (native.ABSENT, 0.0)
            if self._pick and (draws := self._pick.draws(len(path))) is not None:
                noise = (native.span_of(draws), self._pick.temperature)
            _native_children(backend, self._head.descriptor, *self._spans, *key, *noise, *outs)
            self._known[key] = [pair for pair in zip(tokens, chances, strict=True) if pair[1] > 0]
        return self._known[key]
