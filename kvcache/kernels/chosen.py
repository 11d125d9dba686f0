"""Attention to the rows that a scan has chosen."""

import torch

from kvcache.descriptors import accel_attend_chosen
from kvcache.kernels.gather import gather_rows
from quant.kernels import backends
from quant.native import BACKEND_IDS, NATIVE_BACKENDS, span


def attend_chosen(
    rows: torch.Tensor, queries: torch.Tensor, chosen: torch.Tensor, scale: float
) -> torch.Tensor:
    """Each query attends only to its chosen rows, with no correction for the skipped ones.

    Args:
        rows: `[tokens, heads, 2, dim]`, each key beside its value. They may be in host memory.
        queries: float32 `[heads, group, dim]`.
        chosen: int32 `[heads, group, count]`.

    Returns:
        Float32 `[heads, group, dim]`.
    """
    backend, (heads, _, dim) = backends.backend_on(queries.device), queries.shape
    if backend not in NATIVE_BACKENDS:
        fetched = gather_rows(rows, chosen.flatten(1)).unflatten(1, chosen.shape[1:]).float()
        weights = (queries[:, :, None] @ fetched[..., 0, :].mT * scale).softmax(-1)
        return (weights @ fetched[..., 1, :])[:, :, 0]
    out = torch.empty_like(queries)
    ids = span(chosen, torch.int32)
    accel_attend_chosen(
        BACKEND_IDS[backend], span(rows), heads, dim, span(queries), ids, scale, span(out)
    )
    return out
