"""Reads individual tokens' K and V from a sequence's pages."""

import torch

from kvcache.descriptors import accel_read
from kvcache.layer import Batch, Layer
from quant.kernels import backends
from quant.native import NATIVE_BACKENDS, span

NO_TOKEN = 1 << 30


def read(
    layer: Layer, batch: Batch, positions: torch.Tensor, fresh: int = NO_TOKEN
) -> torch.Tensor:
    """Float32 `[n, heads, dim + value_dim]`: each key and its value, in their stored basis.

    Args:
        batch: one sequence, in a layer without a window or drift.
        positions: int32 `[heads, n]`, which have been written.
        fresh: the sinks, and tokens from this position on, come from the residual window if there.
    """
    spec, backend = layer.spec, backends.backend_on(positions.device)
    if backend in NATIVE_BACKENDS:
        shape = (positions.shape[1], spec.heads, spec.dim + spec.value_dim)
        out = positions.new_empty(shape, dtype=torch.float32)
        accel_read(
            layer.descriptor, batch.descriptor, span(positions, torch.int32), fresh, span(out)
        )
        return out
    heads = torch.arange(spec.heads, device=positions.device)[:, None].expand_as(positions)
    heads, places = heads.T.flatten(), positions.T.flatten().long()
    rows = torch.cat(stored_rows(layer, batch, 0, heads, places, False), 1)
    if spec.format.residual_pages:
        finer = torch.cat(stored_rows(layer, batch, 0, heads, places, True), 1)
        is_recent = places >= batch.residual_starts[0, heads].clamp(min=fresh)
        rows = finer.where(((places < spec.format.sinks) | is_recent)[:, None], rows)
    return rows.unflatten(0, (-1, spec.heads))


def read_keys(layer: Layer, batch: Batch, positions: torch.Tensor) -> torch.Tensor:
    """As `read`, for the keys alone: `[heads, n, dim]`, in the model's basis."""
    keys = read(layer, batch, positions)[..., : layer.spec.dim].transpose(0, 1)
    return layer.spec.transform.keys.restore_heads(keys)


def stored_rows(
    layer: Layer,
    batch: Batch,
    sequence: int,
    head: int | torch.Tensor,
    positions: torch.Tensor,
    from_residual: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The dequantized keys and values `[n, dim]` at `positions` `[n]`, in the stored basis."""
    if from_residual:
        places = layer.residual_places(batch.residuals[sequence], head, positions)
        keys, values = layer.residual_keys.get(*places), layer.residual_values.get(*places)
    else:
        places = batch.pool_places(sequence, head, positions)
        keys, values = layer.keys.get(*places), layer.values.get(*places)
    drift = layer.spec.transform.drift
    return keys + drift.at(head, positions + batch.origin(sequence)) if drift else keys, values
