"""Checks the operands, picks the tuned launches and runs them."""

import functools
from dataclasses import replace

import torch

from kvcache.kernels.gpu import eviction, launches, tuning
from kvcache.layer import Batch, Layer
from quant.kernels import backends

# Enough for long sequences to be split, and few enough for the interpreter.
INTERPRETED_PROCESSORS = 4


def write(layer: Layer, batch: Batch, keys: torch.Tensor, values: torch.Tensor) -> None:
    """See `kvcache.kernels.write`."""
    _check(layer, batch, keys, values)
    launches.write(layer, batch, keys, values).run()


def attend(
    layer: Layer,
    batch: Batch,
    queries: torch.Tensor,
    scale: float,
    written: bool,
    log_sums: torch.Tensor | None,
) -> torch.Tensor:
    """See `kvcache.kernels.attend_partly`."""
    _check(layer, batch, queries)
    fmt = layer.spec.format
    if written and fmt.recent and batch.max_tokens + fmt.recent - 1 > fmt.residual_capacity:
        raise ValueError("the block of new tokens is longer than the residual window's slack")
    chip, processors = _chip(queries.device)
    # The mean count picks the program's shape, since `max_tokens` may be a loose bound.
    count = min(batch.max_tokens, -(-len(queries) // max(1, len(batch.table))))
    rows = count * queries.shape[1] // layer.spec.heads
    config = tuning.config_for(chip, tuning.key_of(layer.spec, rows))
    if changes := backends.config_changes():
        config = replace(config, **changes)
    out = queries.new_empty(*queries.shape[:2], layer.spec.value_dim)
    operands = (layer, batch, queries, scale, written, out, log_sums)
    for launch in launches.attend(*operands, config, processors):
        launch.run()
    return out


def compact(
    layer: Layer, batch: Batch, order: torch.Tensor, kept: torch.Tensor, tail: int, moves_tail: bool
) -> None:
    """See `kvcache.kernels.compact`."""
    _check(layer, batch, order, kept)
    for launch in eviction.plan_compact(layer, batch, order, kept, tail, moves_tail):
        launch.run()


@functools.cache
def _chip(device: torch.device) -> tuple[str, int]:
    if device.type != "cuda":
        return tuning.DEFAULT, INTERPRETED_PROCESSORS
    return tuning.chip_of(device), torch.cuda.get_device_properties(device).multi_processor_count


def _check(layer: Layer, batch: Batch, *rows: torch.Tensor) -> None:
    """Shapes only. Page ids and lengths are trusted, since reading them would stall the GPU."""
    sequences, heads = len(batch.table), layer.spec.heads
    shapes = (
        (batch.table, (sequences, heads, batch.table.shape[-1])),
        (batch.lengths, (sequences, heads)),
        (batch.offsets, (sequences + 1,)),
        (batch.residual_starts, (sequences, heads)),
        (batch.residuals, (sequences,)),
    )
    if any(part.shape != shape or part.dtype is not torch.int32 for part, shape in shapes):
        raise ValueError(
            f"the batch's tables are not int32 for {sequences} sequences and {heads} heads"
        )
    device = layer.keys.data.device
    if not all(x.is_contiguous() and x.device == device for x in (*rows, *(p for p, _ in shapes))):
        raise ValueError(f"a Triton kernel needs contiguous tensors on {device}")
