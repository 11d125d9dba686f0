"""Plans the kernel launches. No tensor values are read, so CUDA graphs can capture them."""

import functools
import math
from typing import Any, NamedTuple

import torch

from kvcache.kernels.gpu import addresses, division, merging, preparing, splits
from kvcache.kernels.gpu.page_layout import layout_of
from kvcache.kernels.gpu.products import Arithmetic
from kvcache.kernels.gpu.tuning import Config
from kvcache.kernels.rotary import Rotary
from kvcache.layer import Batch, Layer, LayerSpec
from kvcache.quantization.basis import Basis
from quant.kernels import RMSNorm
from quant.kernels.gpu.launch import Launch

# The fewest rows that tensor cores take, for the products with a basis.
BASIS_ROWS = 16
RESIDUAL_TILE_TOKENS = 16
MAX_RESIDUAL_SPLITS = 6
MERGED_ELEMENTS = 4096
# Left alone, the assembler spills a few registers to fit more programs than are launched.
MAX_REGISTERS = 255
LOG2_E = math.log2(math.e)

# The kernels' arguments, by name. Each kernel takes those that it declares.
Arguments = dict[str, Any]


class NewRows(NamedTuple):
    """Each is `[tokens, its heads, dim]`. Keys without values are rotated, and not stored."""

    queries: torch.Tensor | None
    keys: torch.Tensor | None = None
    values: torch.Tensor | None = None
    rope: Rotary | None = None


class Attention(NamedTuple):
    """What `kvcache.kernels.attend_partly` is asked, and where its results go.

    Attributes:
        skipped: how many of the batch's new tokens come before these queries.
    """

    scale: float
    written: bool
    out: torch.Tensor
    log_sums: torch.Tensor | None = None
    sink_logits: torch.Tensor | None = None
    skipped: int = 0


class Scratch(NamedTuple):
    """What a layer's kernels hand to each other. Logits are scaled for base 2.

    Attributes:
        firsts: see `division`.
        rotated: `[tokens, query_heads, dim]`, the queries in the keys' basis.
        centres: `[tokens, query_heads]`, what the keys' mean adds to a logit, where that matters.
        drifts: `[tokens, query_heads, steps]`, what each step of their drift adds.
        outputs: `[programs, rows, value_dim]`.
        log_masses: `[programs, rows]`.
    """

    firsts: torch.Tensor | None = None
    rotated: torch.Tensor | None = None
    centres: torch.Tensor | None = None
    drifts: torch.Tensor | None = None
    outputs: torch.Tensor | None = None
    log_masses: torch.Tensor | None = None


def prepare(layer: Layer, batch: Batch, rows: NewRows) -> Launch:
    """The launch that rotates and stores new rows, with no attention after it."""
    unused = dict.fromkeys(("written", "programs", "residual_splits", "block_rows", "skipped"), 0)
    named = _operands(layer, batch, rows) | Scratch()._asdict() | unused
    return _prepare(layer, rows, named | {"scale": 0.0})


def attend(
    layer: Layer, batch: Batch, rows: NewRows, asked: Attention, config: Config, processors: int
) -> list[Launch]:
    """A layer's three launches: prepare the rows, attend in splits, and merge those."""
    spec, named = layer.spec, _operands(layer, batch, rows)
    config = config.fitted_to(spec)
    programs, residual_splits, places = _shares(spec, batch, named, config, processors)
    named |= asked._asdict() | _scratch(spec, batch, asked, places, config.rows)._asdict()
    named |= {
        "scale": asked.scale * LOG2_E,
        "written": int(asked.written),
        "programs": programs,
        "residual_splits": residual_splits,
        "block_rows": config.rows,
        "BLOCK_ROWS": config.rows,
        "STAGES": config.stages,
    }
    named["POOL"], named["RESIDUAL"] = _arithmetic(named, config)
    options = {"num_warps": config.warps, "maxnreg": MAX_REGISTERS}
    read = _launch(splits.attend_in_splits, (places,), named, options)
    return [_prepare(layer, rows, named), read, _merge(spec, named, processors)]


def _shares(
    spec: LayerSpec, batch: Batch, named: Arguments, config: Config, processors: int
) -> tuple[int, int, int]:
    """The programs that `division` shares out, a block's residual splits, and the most in all."""
    tokens, group = named["tokens"], named["group"]
    active = min(tokens, len(batch.lengths))
    blocks = spec.heads * min(
        active * _cdiv(batch.max_tokens * group, config.rows),
        (tokens * group + active * (config.rows - 1)) // config.rows,
    )
    wave = processors * config.programs
    residual_splits = min(
        spec.format.residual_pages * 2, MAX_RESIDUAL_SPLITS, max(1, wave // max(1, 4 * blocks))
    )
    # The residual window's programs are short, and soon make room for the last of the others.
    programs = wave - min(blocks * residual_splits, wave // 16)
    if batch.addresses is None:
        programs = min(programs, blocks * _cdiv(batch.table.shape[2], division.MIN_PAGES.value))
    return programs, residual_splits, programs + blocks * (1 + residual_splits)


def _scratch(spec: LayerSpec, batch: Batch, asked: Attention, places: int, rows: int) -> Scratch:
    empty = functools.partial(asked.out.new_empty, dtype=torch.float32)
    shape, drift = asked.out.shape[:2], spec.transform.drift
    needs_sums = asked.log_sums is not None or asked.sink_logits is not None
    has_centres = spec.softcap or (needs_sums and spec.transform.keys.mean is not None)
    return Scratch(
        batch.offsets.new_empty(batch.lengths.numel() + 1),
        empty((*shape, spec.dim)),
        empty(shape) if has_centres else None,
        empty((*shape, len(drift.table))) if drift else None,
        empty((places, rows, spec.value_dim)),
        empty((places, rows)),
    )


def _prepare(layer: Layer, rows: NewRows, named: Arguments) -> Launch:
    spec, tokens = layer.spec, named["tokens"]
    blocks = int(named["firsts"] is not None)
    if rows.queries is not None:
        blocks += _cdiv(tokens * named["group"], BASIS_ROWS)
    if rows.keys is not None:
        blocks += _cdiv(tokens, BASIS_ROWS) * (1 if rows.values is None else len(layer.pools))
    warps = 4 if (widest := max(spec.dim, spec.value_dim)) <= 128 else 8 if widest <= 512 else 16
    # A latent's slice of the matrix is 64 KB, and sm_89 has no shared memory for a second one.
    options = {"num_warps": warps, "num_stages": 3 if widest <= 512 else 2}
    if warps <= 8:
        options["maxnreg"] = MAX_REGISTERS
    named = named | {"ROWS": BASIS_ROWS}
    return _launch(preparing.prepare_rows, (blocks, spec.heads), named, options)


def _merge(spec: LayerSpec, named: Arguments, processors: int) -> Launch:
    """Rows share a read of the matrix, but each that a program has slows it through the splits."""
    count, width = named["tokens"] * named["group"], 1 << (spec.value_dim - 1).bit_length()
    load = count * spec.heads / processors
    rows = 1 if load <= 2 or width > 256 else 4 if load <= 16 else BASIS_ROWS
    shape = {"DIM": spec.value_dim, "WIDTH": width, "ROWS": rows}
    shape["SPLITS"] = max(1, MERGED_ELEMENTS // (rows * width))
    options = {"num_warps": 4 if width <= 128 else 8, "num_stages": 2, "maxnreg": MAX_REGISTERS}
    return _launch(merging.merge_splits, (_cdiv(count, rows), spec.heads), named | shape, options)


def _arithmetic(named: Arguments, config: Config) -> tuple[Arithmetic, Arithmetic | None]:
    """For the pool, and for the residual window."""
    routes = (config.route != "float", config.route == "int8")
    pool = Arithmetic(named["KEYS"], named["VALUES"], *routes, config.axis, config.tokens)
    if named["RESIDUAL_KEYS"] is None:
        return pool, None
    layouts = (named["RESIDUAL_KEYS"], named["RESIDUAL_VALUES"])
    return pool, Arithmetic(*layouts, False, False, config.axis, RESIDUAL_TILE_TOKENS)


def _operands(layer: Layer, batch: Batch, rows: NewRows) -> Arguments:
    spec, fmt, transform = layer.spec, layer.spec.format, layer.spec.transform
    on_keys, on_values, drift = transform.keys, transform.values, transform.drift
    given = rows.keys if rows.queries is None else rows.queries
    assert given is not None
    parts = (layer.keys, layer.values, layer.residual_keys, layer.residual_values)
    layouts = [layout_of(pages.codec, pages.dim, pages.holds_keys) for pages in parts]
    cos, sin, query_norm, key_norm = rows.rope or (None,) * 4
    return {
        **addresses.arguments(layer, batch),
        "offsets": batch.offsets,
        "lengths": batch.lengths,
        "residual_starts": batch.residual_starts,
        "residuals": batch.residuals,
        "origins": batch.origins if drift else None,
        "ancestors": batch.ancestors,
        "sequences": len(batch.lengths),
        "tokens": len(given),
        "heads": spec.heads,
        "group": given.shape[1] // spec.heads,
        "queries": rows.queries,
        "new_keys": rows.keys,
        "new_values": rows.values,
        "query_stride": _token_stride(rows.queries),
        "key_stride": _token_stride(rows.keys),
        "value_stride": _token_stride(rows.values),
        "cos": None if cos is None else cos.contiguous(),
        "sin": None if sin is None else sin.contiguous(),
        **_norm("query", query_norm),
        **_norm("key", key_norm),
        "key_means": on_keys.mean,
        "key_encode": on_keys.encode,
        "key_decode": on_keys.decode,
        "key_matrix_stride": _matrix_stride(on_keys),
        "value_means": on_values.mean,
        "value_encode": on_values.encode,
        "value_decode": on_values.decode,
        "value_matrix_stride": _matrix_stride(on_values),
        "drift": drift.table if drift else None,
        "drift_steps": len(drift.table) if drift else 0,
        "drift_pages": drift.pages if drift else 0,
        "sinks": fmt.sinks,
        "recent": fmt.recent,
        "residual_pages": fmt.residual_pages,
        "window": spec.window or 0,
        "softcap": spec.softcap * LOG2_E,
        "CAPPED": bool(spec.softcap),
        "WRAPS": spec.window is not None,
        "CHUNKED": spec.is_chunked,
        "KEYS": layouts[0],
        "VALUES": layouts[1],
        "RESIDUAL_KEYS": layouts[2] if fmt.residual_pages else None,
        "RESIDUAL_VALUES": layouts[3] if fmt.residual_pages else None,
    }


def _launch(kernel: Any, grid: tuple[int, ...], named: Arguments, options: Arguments) -> Launch:
    return Launch(kernel, grid, tuple(map(named.__getitem__, kernel.arg_names)), options)


def _norm(kind: str, norm: RMSNorm | None) -> Arguments:
    weight, eps, offset = norm or (None, 0, 0)
    return {f"{kind}_norm": weight, f"{kind}_eps": float(eps), f"{kind}_offset": float(offset)}


def _token_stride(rows: torch.Tensor | None) -> int:
    return 0 if rows is None else rows.stride(0)


def _matrix_stride(basis: Basis) -> int:
    """The stride between heads' matrices, or 0 if they share one."""
    return basis.encode.stride(0) if basis.encode is not None and len(basis.encode) > 1 else 0


def _cdiv(count: int, size: int) -> int:
    return -(-count // size)
