"""Plans the kernel launches. No tensor values are read, so CUDA graphs can capture them."""

import math
from typing import Any

import torch
import triton

from kvcache.kernels.gpu import addresses, bases, packing, splits
from kvcache.kernels.gpu.page_layout import layout_of
from kvcache.kernels.gpu.tuning import Config
from kvcache.layer import Batch, Layer, LayerSpec
from kvcache.quantization.basis import Basis, Drift
from kvcache.quantization.codecs import PAGE_TOKENS
from quant.kernels.gpu.launch import Launch

# The fewest rows that tensor cores take, for the products with a basis.
BASIS_ROWS = 16
QUERY_CHANNELS = 32
RESIDUAL_TILE_TOKENS = 16
MAX_RESIDUAL_SPLITS = 6
# With more splits there are few rows, and each is merged by a program of its own. So is a wide one.
MAX_SPLITS_OF_JOINT_MERGE = 8
MERGED_ELEMENTS = 4096
# Left alone, the assembler spills a few registers to fit more programs than are launched.
MAX_REGISTERS = 255
LOG2_E = math.log2(math.e)


def write(layer: Layer, batch: Batch, keys: torch.Tensor, values: torch.Tensor) -> Launch:
    """The launch for `kvcache.kernels.write`, which documents the shapes."""
    spec, on_keys, on_values = layer.spec, layer.spec.transform.keys, layer.spec.transform.values
    drift = spec.transform.drift
    arguments = (
        *(keys, values, *addresses.arguments(layer, batch)),
        *(batch.lengths, batch.offsets, batch.residuals),
        *(on_keys.mean, on_values.mean, on_keys.encode, on_values.encode),
        *(drift and drift.table, batch.origins, *_drift_shape(drift)),
        *(_stride(on_keys), _stride(on_values), len(keys), len(batch.table)),
        *(spec.format.sinks, spec.format.residual_pages, *_layouts(layer), BASIS_ROWS),
    )
    grid = (triton.cdiv(len(keys), BASIS_ROWS), spec.heads, len(layer.pools))
    warps = 4 if (widest := max(spec.dim, spec.value_dim)) <= 128 else 8 if widest <= 512 else 16
    # A latent's slice of the matrix is 64 KB, and sm_89 has no shared memory for a second one.
    stages = 3 if widest <= 512 else 2
    return Launch(packing.write_rows, grid, arguments, {"num_warps": warps, "num_stages": stages})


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
    """The launches for `kvcache.kernels.attend_partly`, which documents the shapes.

    A soft cap or a drift also costs a small product in PyTorch, which runs at once.
    """
    spec, fmt, transform = layer.spec, layer.spec.format, layer.spec.transform
    (tokens, query_heads, dim), (sequences, heads, columns) = queries.shape, batch.table.shape
    group = query_heads // heads
    count, blocks = tokens * group, triton.cdiv(min(batch.max_tokens, tokens) * group, config.rows)
    # The lengths are not known here. Splits that get no pages exit at once.
    wanted = processors * config.programs // max(1, heads * max(sequences, count // config.rows))
    most = triton.cdiv(columns * PAGE_TOKENS, splits.MIN_TOKENS.value)
    most = most if batch.addresses is None else wanted
    residual_splits = min(fmt.residual_pages * 2, MAX_RESIDUAL_SPLITS, max(1, wanted // 4))
    parts = residual_splits + max(1, min(wanted - residual_splits, most))

    rotated = torch.empty_like(queries, dtype=torch.float32)
    outputs = rotated.new_empty(tokens, query_heads, parts, spec.value_dim)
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
            *(rotated, outputs, log_masses, *addresses.arguments(layer, batch)),
            *(batch.lengths, batch.offsets, batch.residual_starts, batch.residuals),
            batch.origins,
            *_mean_logits(spec, queries, scale * LOG2_E),
            *(spec.softcap * LOG2_E, *_drift_shape(transform.drift)),
            *(fmt.sinks, fmt.recent, fmt.residual_pages, spec.window or 0, int(written)),
            *(residual_splits, parts, blocks, group, *_layouts(layer), spec.window is not None),
            *(
                spec.is_chunked,
                is_integer,
                config.rows,
                config.tokens,
                RESIDUAL_TILE_TOKENS,
                config.stages,
            ),
        ),
        {"num_warps": config.warps, "maxnreg": MAX_REGISTERS},
    )
    width = triton.next_power_of_2(spec.value_dim)
    rows = 1 if parts > MAX_SPLITS_OF_JOINT_MERGE or width > 256 else BASIS_ROWS
    merge = Launch(
        bases.merge_splits,
        (triton.cdiv(count, rows), heads),
        (
            *(outputs, log_masses, batch.offsets[-1:], queries, out, log_sums),
            # Capped logits include the keys' mean already.
            None if spec.softcap else transform.keys.mean,
            *(transform.values.mean, transform.values.decode, _stride(transform.values), scale),
            *(count, parts, group, dim, spec.value_dim, width, rows),
            max(1, MERGED_ELEMENTS // (rows * width)),
        ),
        {"num_warps": 4 if width <= 128 else 8, "num_stages": 2, "maxnreg": MAX_REGISTERS},
    )
    return [rotate, read, merge]


def _layouts(layer: Layer) -> list[Any]:
    parts = (layer.keys, layer.values, layer.residual_keys, layer.residual_values)
    layouts = [layout_of(pages.codec, pages.dim, pages.holds_keys) for pages in parts]
    return layouts if layer.spec.format.residual_pages else [*layouts[:2], None, None]


def _mean_logits(spec: LayerSpec, queries: torch.Tensor, scale: float) -> list[torch.Tensor | None]:
    """The `centres` and `drifts` of `splits.attend_in_splits`."""
    keys, drift = spec.transform.keys, spec.transform.drift
    if not spec.softcap and not drift:
        return [None, None]
    rows, centres, drifts = queries.unflatten(1, (spec.heads, -1)).float() * scale, None, None
    if spec.softcap:
        centres = (rows * (0 if keys.mean is None else keys.mean[:, None])).sum(-1)
    if drift:
        rows = rows if keys.decode is None else torch.einsum("thgi,hij->thgj", rows, keys.decode)
        drifts = torch.einsum("thgi,shi->thgs", rows, drift.table).contiguous()
    return [centres, drifts]


def _drift_shape(drift: Drift | None) -> tuple[int, int]:
    return (len(drift.table), drift.pages) if drift else (0, 0)


def _stride(basis: Basis) -> int:
    """The stride between heads' matrices, or 0 if they share one."""
    return basis.encode.stride(0) if basis.encode is not None and len(basis.encode) > 1 else 0
