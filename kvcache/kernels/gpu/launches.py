"""Plans the kernel launches. No tensor values are read, so CUDA graphs can capture them."""

from typing import Any

import torch
import triton

from kvcache.kernels.gpu import bases, packing, splits
from kvcache.kernels.gpu.page_layout import layout_of
from kvcache.kernels.gpu.tuning import Config
from kvcache.layer import Batch, Layer
from kvcache.quantization.basis import Basis
from kvcache.quantization.codecs import PAGE_TOKENS
from quant.kernels.gpu.launch import Launch

# The fewest rows that tensor cores take, for the products with a basis.
BASIS_ROWS = 16
QUERY_CHANNELS = 32
RESIDUAL_TILE_TOKENS = 16
MAX_RESIDUAL_SPLITS = 6
# With more splits there are few rows, and each is merged by a program of its own.
MAX_SPLITS_OF_JOINT_MERGE = 8
MERGED_ELEMENTS = 4096
# Left alone, the assembler spills a few registers to fit more programs than are launched.
MAX_REGISTERS = 255


def write(layer: Layer, batch: Batch, keys: torch.Tensor, values: torch.Tensor) -> Launch:
    """The launch for `kvcache.kernels.write`, which documents the shapes."""
    spec, on_keys, on_values = layer.spec, layer.spec.transform.keys, layer.spec.transform.values
    arguments = (
        *(keys, values, *_pages(layer)),
        *(batch.table, batch.lengths, batch.offsets, batch.residuals),
        *(on_keys.mean, on_values.mean, on_keys.encode, on_values.encode),
        *(_stride(on_keys), _stride(on_values), len(keys), len(batch.table), batch.table.shape[2]),
        *(spec.format.sinks, spec.format.residual_pages, *_layouts(layer), BASIS_ROWS),
    )
    grid = (triton.cdiv(len(keys), BASIS_ROWS), spec.heads, 2)
    return Launch(packing.write_rows, grid, arguments, {"num_warps": 4 if spec.dim <= 128 else 8})


def attend(
    layer: Layer,
    batch: Batch,
    queries: torch.Tensor,
    scale: float,
    written: bool,
    out: torch.Tensor,
    log_sums: torch.Tensor | None,
    config: Config,
    processors: int,
) -> list[Launch]:
    """The launches for `kvcache.kernels.attend_partly`, which documents the shapes."""
    spec, fmt, transform = layer.spec, layer.spec.format, layer.spec.transform
    (tokens, query_heads, dim), (sequences, heads, columns) = queries.shape, batch.table.shape
    group = query_heads // heads
    count, blocks = tokens * group, triton.cdiv(batch.max_tokens * group, config.rows)
    # The lengths are not known here. Splits that get no pages exit at once.
    wanted = processors * config.programs // max(1, heads * max(sequences, count // config.rows))
    most = triton.cdiv(columns * PAGE_TOKENS, splits.MIN_TOKENS.value)
    residual_splits = min(fmt.residual_pages * 2, MAX_RESIDUAL_SPLITS, max(1, wanted // 4))
    parts = residual_splits + max(1, min(wanted - residual_splits, most))

    rotated = torch.empty_like(queries, dtype=torch.float32)
    outputs = rotated.new_empty(tokens, query_heads, parts, dim)
    log_masses = rotated.new_empty(tokens, query_heads, parts)
    rotate = Launch(
        bases.rotate_queries,
        (triton.cdiv(count, BASIS_ROWS), heads, triton.cdiv(dim, QUERY_CHANNELS)),
        (
            *(queries, rotated, transform.keys.decode, _stride(transform.keys), scale),
            *(count, group, dim, QUERY_CHANNELS, BASIS_ROWS),
        ),
        {"num_warps": 2},
    )
    is_integer = config.route == "int8"
    read = Launch(
        splits.attend_in_splits,
        (parts * blocks, heads, sequences),
        (
            *(rotated, outputs, log_masses, *_pages(layer)),
            *(batch.table, batch.lengths, batch.offsets, batch.residual_starts, batch.residuals),
            *(columns, fmt.sinks, fmt.recent, fmt.residual_pages, spec.window or 0, int(written)),
            *(residual_splits, parts, blocks, group, *_layouts(layer), spec.window is not None),
            *(is_integer, config.rows, config.tokens, RESIDUAL_TILE_TOKENS, config.stages),
        ),
        {"num_warps": config.warps, "maxnreg": MAX_REGISTERS},
    )
    width = triton.next_power_of_2(dim)
    rows = 1 if parts > MAX_SPLITS_OF_JOINT_MERGE else BASIS_ROWS
    merge = Launch(
        bases.merge_splits,
        (triton.cdiv(count, rows), heads),
        (
            *(outputs, log_masses, queries, out, log_sums, transform.keys.mean),
            *(transform.values.mean, transform.values.decode, _stride(transform.values), scale),
            *(count, parts, group, dim, width, rows, max(1, MERGED_ELEMENTS // (rows * width))),
        ),
        {"num_warps": 4 if dim <= 128 else 8, "num_stages": 2, "maxnreg": MAX_REGISTERS},
    )
    return [rotate, read, merge]


def _pages(layer: Layer) -> list[torch.Tensor | None]:
    if not layer.spec.format.residual_pages:
        return [layer.keys.data, layer.values.data, None, None]
    return [x.data for x in (layer.keys, layer.values, layer.residual_keys, layer.residual_values)]


def _layouts(layer: Layer) -> list[Any]:
    fmt, dim = layer.spec.format, layer.spec.dim
    residuals = [
        layout_of(fmt.residual, dim, keys) if fmt.residual_pages else None for keys in (True, False)
    ]
    return [layout_of(fmt.keys, dim, True), layout_of(fmt.values, dim, False), *residuals]


def _stride(basis: Basis) -> int:
    """The stride between heads' matrices, or 0 if they share one."""
    return basis.encode.stride(0) if basis.encode is not None and len(basis.encode) > 1 else 0
