"""Attention to the rows that a scan has chosen."""

import ctypes

import torch

from kvcache.kernels.gather import gather_rows
from quant import native
from quant.kernels import backends

_native_attend = native.function(
    "accel_attend_chosen",
    *(ctypes.c_int64, native.Span, ctypes.c_int64, ctypes.c_int64, native.Span, native.Span),
    *(ctypes.c_float, native.Span),
)


def attend_chosen(
    rows: torch.Tensor, queries: torch.Tensor, chosen: torch.Tensor, scale: float
) -> torch.Tensor:
    """Each query attends to its own rows alone, and nothing makes up for the others' weight.

    Args:
        rows: `[tokens, heads, 2, dim]`, each key beside its value. They may be in host memory.
        queries: float32 `[heads, group, dim]`.
        chosen: int32 `[heads, group, count]`.

    Returns:
        Float32 `[heads, group, dim]`.
    """
    backend, (heads, _, dim) = backends.backend_on(queries.device), queries.shape
    if backend not in native.NATIVE_BACKENDS:
        fetched = gather_rows(rows, chosen.flatten(1)).unflatten(1, chosen.shape[1:]).float()
        weights = (queries[:, :, None] @ fetched[..., 0, :].mT * scale).softmax(-1)
        return (weights @ fetched[..., 1, :])[:, :, 0]
    out = torch.empty_like(queries)
    _native_attend(
        *(native.BACKEND_IDS[backend], native.span(rows), heads, dim, native.span(queries)),
        *(native.span(chosen, torch.int32), scale, native.span(out)),
    )
    return out
