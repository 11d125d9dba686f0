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
    if backends.backend_on(positions.device) not in NATIVE_BACKENDS:
        return _reference(layer, batch, positions[None], fresh)[0]
    shape = (positions.shape[1], layer.spec.heads, layer.spec.dim + layer.spec.value_dim)
    out = positions.new_empty(shape, dtype=torch.float32)
    accel_read(layer.descriptor, batch.descriptor, span(positions, torch.int32), fresh, span(out))
    return out


def read_keys(layer: Layer, batch: Batch, positions: torch.Tensor) -> torch.Tensor:
    """As `read`, for the keys alone, in the model's basis, and for any number of sequences.

    `positions` is `[sequences * heads, n]`, and the result `[sequences * heads, n, dim]`.
    """
    positions = positions.unflatten(0, (-1, layer.spec.heads))
    if backends.backend_on(positions.device) in NATIVE_BACKENDS:
        parts = (read(layer, batch.only(index), own) for index, own in enumerate(positions))
        keys = torch.stack([part[..., : layer.spec.dim] for part in parts])
    else:
        keys = _reference(layer, batch, positions, NO_TOKEN)[..., : layer.spec.dim]
    return layer.spec.transform.keys.restore_heads(keys.transpose(1, 2)).flatten(0, 1)


def _reference(layer: Layer, batch: Batch, positions: torch.Tensor, fresh: int) -> torch.Tensor:
    """From `positions` `[sequences, heads, n]` to rows `[sequences, n, heads, dim + value_dim]`."""
    fmt, shape = layer.spec.format, positions.mT.shape
    axes = torch.meshgrid([torch.arange(n, device=positions.device) for n in shape], indexing="ij")
    sequences, heads, places = axes[0].flatten(), axes[2].flatten(), positions.mT.flatten().long()
    rows = torch.cat(stored_rows(layer, batch, sequences, heads, places, False), 1)
    if fmt.residual_pages:
        finer = torch.cat(stored_rows(layer, batch, sequences, heads, places, True), 1)
        is_recent = places >= batch.residual_starts[sequences, heads].clamp(min=fresh)
        rows = finer.where(((places < fmt.sinks) | is_recent)[:, None], rows)
    return rows.unflatten(0, shape)


def stored_rows(
    layer: Layer,
    batch: Batch,
    sequence: int | torch.Tensor,
    head: int | torch.Tensor,
    positions: torch.Tensor,
    from_residual: bool,
    slots: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The dequantized keys and values `[n, dim]` at `positions` `[n]`, in the stored basis.

    A tree's tokens lie in other `slots` `[n]`.
    """
    slots = positions if slots is None else slots
    if from_residual:
        places = layer.residual_places(batch.residuals[sequence], head, slots)
        keys, values = layer.residual_keys.get(*places), layer.residual_values.get(*places)
    else:
        places = batch.pool_places(sequence, head, slots)
        keys, values = layer.keys.get(*places), layer.values.get(*places)
    drift = layer.spec.transform.drift
    return keys + drift.at(head, positions + batch.origin(sequence)) if drift else keys, values
