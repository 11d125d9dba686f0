"""Checks the operands, picks the tuned launches and runs them."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch

from kvcache.kernels.gpu import eviction, launches, paths, tuning
from kvcache.kernels.gpu.launches import Attention, NewRows
from kvcache.layer import Batch, Layer
from quant.kernels import backends
from quant.kernels.gpu.launch import Launch

# Enough for long sequences to be split, and few enough for the interpreter.
INTERPRETED_PROCESSORS = 4
# More queries attend piece by piece, which bounds the float32 scratch memory.
PIECE_ELEMENTS = 1 << 24


def prepare(layer: Layer, batch: Batch, rows: NewRows) -> None:
    """Rotates the queries and keys if there is a `rope`, and writes if there are values."""
    _check_rows(layer, batch, rows)
    launches.prepare(layer, batch, rows).run()


def attend(
    layer: Layer,
    batch: Batch,
    rows: NewRows,
    scale: float,
    written: bool,
    log_sums: torch.Tensor | None = None,
    sink_logits: torch.Tensor | None = None,
) -> torch.Tensor:
    """`prepare`, then `kvcache.kernels.attend_partly` and `add_sinks_`, in three launches."""
    _check_rows(layer, batch, rows)
    spec, fmt, queries = layer.spec, layer.spec.format, rows.queries
    assert queries is not None
    if written and fmt.recent and batch.max_tokens + fmt.recent - 1 > fmt.residual_capacity:
        raise ValueError("the block of new tokens is longer than the residual window's slack")
    if scale < 0:
        raise ValueError(f"the attention scale is negative: {scale}")
    if sink_logits is not None:
        _check_vector("sink_logits", sink_logits, queries.shape[1], queries.device)
    (tokens, query_heads, _), (chip, processors) = queries.shape, _chip(queries.device)
    out = queries.new_empty(tokens, query_heads, spec.value_dim)
    if not tokens:
        return out
    # The mean count picks the program's shape, since `max_tokens` may be a loose bound.
    count = min(batch.max_tokens, -(-tokens // len(batch.lengths)))
    config = tuning.config_for(chip, tuning.key_of(spec, count, query_heads // spec.heads))
    if changes := backends.config_changes():
        config = replace(config, **changes)

    pieces = [(rows, Attention(scale, written, out, log_sums, sink_logits))]
    most = max(1, PIECE_ELEMENTS // (query_heads * max(spec.dim, spec.value_dim)))
    if tokens > most:
        if rows.keys is not None:
            prepare(layer, batch, rows)
        pieces = []
        for own in (slice(first, first + most) for first in range(0, tokens, most)):
            sums = None if log_sums is None else log_sums[own]
            asked = Attention(scale, written, out[own], sums, sink_logits, own.start)
            pieces.append((NewRows(queries[own]), asked))
    for piece in pieces:
        _run(launches.attend(layer, batch, *piece, config, processors))
    return out


def compact(
    layer: Layer, batch: Batch, order: torch.Tensor, kept: torch.Tensor, tail: int, moves_tail: bool
) -> None:
    """See `kvcache.kernels.compact`."""
    _check(layer, batch, order, kept)
    _run(eviction.plan_compact(layer, batch, order, kept, tail, moves_tail))


def compact_together(
    layers: Sequence[Layer], batch: Batch, order: torch.Tensor, cuts: Sequence[tuple[int, ...]]
) -> None:
    """See `kvcache.kernels.compact_together`."""
    _check(layers[0], batch, order)
    _run(eviction.plan_compact_together(layers, batch, order, cuts))


def keep_paths(operands: Sequence[tuple[Layer, Batch]], sources: torch.Tensor) -> None:
    """See `kvcache.kernels.keep_paths`. `sources` is int32 `[sequences, 32]`."""
    if any(len(batch.lengths) != len(sources) for _, batch in operands):
        raise ValueError("there must be one path for each sequence")
    _run(paths.plan(operands, sources))


def _run(planned: list[Launch]) -> None:
    for launch in planned:
        launch.run()


@functools.cache
def _chip(device: torch.device) -> tuple[str, int]:
    if device.type != "cuda":
        return tuning.DEFAULT, INTERPRETED_PROCESSORS
    return tuning.chip_of(device), torch.cuda.get_device_properties(device).multi_processor_count


def _check_rows(layer: Layer, batch: Batch, rows: NewRows) -> None:
    """A token's heads lie side by side, but tokens may be apart, as after a joint projection."""
    _check(layer, batch)
    spec, device = layer.spec, batch.offsets.device
    given = [x for x in rows[:3] if x is not None]
    if rows.queries is not None:
        spec.check_queries(rows.queries)
    if rows.keys is not None:
        spec.check_rows(rows.keys, rows.values)
    if any(len(x) != len(given[0]) for x in given):
        raise ValueError("the queries and the keys are not of the same tokens")
    if not all(x.device == device and _has_dense_tokens(x) for x in given):
        raise ValueError(f"a Triton kernel needs contiguous tensors on {device}")
    masks = batch.ancestors
    if masks is not None and (masks.dtype is not torch.int32 or len(masks) < len(given[0])):
        raise ValueError("the ancestors are not an int32 for each token")
    if rows.rope:
        for name, x in zip(("cos", "sin"), rows.rope[:2], strict=True):
            if x.shape != (shape := (len(given[0]), spec.dim)) or x.device != device:
                raise ValueError(f"{name} is {tuple(x.shape)} where the input needs {shape}")
        for norm in filter(None, rows.rope[2:]):
            _check_vector("a head's norm", norm.weight, spec.dim, device)


def _has_dense_tokens(rows: torch.Tensor) -> bool:
    return rows.stride(2) == 1 and (rows.shape[1] == 1 or rows.stride(1) == rows.shape[2])


def _check_vector(name: str, x: torch.Tensor, size: int, device: torch.device) -> None:
    if x.shape != (size,) or not x.is_contiguous() or x.device != device:
        raise ValueError(f"{name} must have {size} contiguous elements on {device}")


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
