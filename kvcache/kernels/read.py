"""Single rows out of a sequence's pages."""

import ctypes

import torch

from kvcache import descriptors
from kvcache.layer import Batch, Layer
from quant import native
from quant.kernels import backends

NO_TOKEN = 1 << 30

_native_read = native.function(
    "accel_read",
    ctypes.POINTER(descriptors.Layer),
    ctypes.POINTER(descriptors.Batch),
    *(native.Span, ctypes.c_int64, native.Span),
)


def read(
    layer: Layer, batch: Batch, positions: torch.Tensor, fresh: int = NO_TOKEN
) -> torch.Tensor:
    """Float32 `[n, heads, 2, dim]`: each key beside its value, in the basis they are stored in.

    Args:
        batch: one sequence.
        positions: int32 `[heads, n]`, which have been written.
        fresh: tokens from here on come from the residual window if it has them, as the sinks always
            do.
    """
    spec, backend = layer.spec, backends.backend_on(positions.device)
    if backend in native.NATIVE_BACKENDS:
        out = positions.new_empty(positions.shape[1], spec.heads, 2, spec.dim, dtype=torch.float32)
        own = native.span(positions, torch.int32)
        _native_read(layer.descriptor, batch.descriptor, own, fresh, native.span(out))
        return out
    heads = torch.arange(spec.heads, device=positions.device)[:, None].expand_as(positions)
    heads, places = heads.T.flatten(), positions.T.flatten().long()
    in_pool = batch.pool_places(0, heads, places)
    rows = torch.stack([part.get(*in_pool) for part in (layer.keys, layer.values)], 1)
    if spec.format.residual_pages:
        in_residual = layer.residual_places(batch.residuals[0], heads, places)
        finer = torch.stack(
            [part.get(*in_residual) for part in (layer.residual_keys, layer.residual_values)], 1
        )
        is_recent = places >= batch.residual_starts[0, heads].clamp(min=fresh)
        rows = finer.where(((places < spec.format.sinks) | is_recent)[:, None, None], rows)
    return rows.unflatten(0, (-1, spec.heads))


def read_keys(layer: Layer, batch: Batch, positions: torch.Tensor) -> torch.Tensor:
    """As `read`, for the keys alone: `[heads, n, dim]`, in the model's basis."""
    keys = read(layer, batch, positions)[:, :, 0].transpose(0, 1)
    return layer.spec.transform.keys.restore_heads(keys)
