"""The small kernels around attention, in Triton, for an SGLang that lacks its compiled ones.

Each is one launch, as SGLang's own are. Names and arguments are those that SGLang calls.
"""

import torch
import triton
import triton.language as tl

# The elements that one program handles.
TILE = 4096


@triton.jit
def _norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    x_stride: tl.tensor,
    head_stride: tl.tensor,
    residual_stride: tl.tensor,
    out_stride: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    mask = (row < rows) & (column < WIDTH)
    token, place = row // heads, row % heads * head_stride + column
    value = tl.load(x + token * x_stride + place, mask, 0).to(tl.float32)
    if residual is not None:
        value += tl.load(residual + token * residual_stride + place, mask, 0).to(tl.float32)
        tl.store(residual + token * residual_stride + place, value, mask)
    scale = tl.rsqrt(tl.sum(value * value, 1)[:, None] / WIDTH + eps)
    gain = tl.load(weight + column, column < WIDTH, 0).to(tl.float32) + OFFSET
    tl.store(out + token * out_stride + place, value * scale * gain, mask)


@triton.jit
def _gate(
    x: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    source, mask = x + index + index // width * width, index < size
    gate = tl.load(source, mask, 0).to(tl.float32)
    if KIND == "silu":
        share = tl.sigmoid(gate)
    elif KIND == "gelu":
        share = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    else:
        share = tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    tl.store(out + index, gate * share * tl.load(source + width, mask, 0).to(tl.float32), mask)


@triton.jit
def _rotate(
    x: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    size: tl.tensor,
    heads: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    PAIRS: tl.constexpr,
    IN_HALVES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    token, head, pair = index // (heads * PAIRS), index // PAIRS % heads, index % PAIRS
    mask = index < size
    angle = table + tl.load(positions + token, mask, 0).to(tl.int64) * 2 * PAIRS + pair
    cos, sin = tl.load(angle, mask).to(tl.float32), tl.load(angle + PAIRS, mask).to(tl.float32)
    first = x + token * token_stride + head * head_stride + pair * (1 if IN_HALVES else 2)
    second = first + (PAIRS if IN_HALVES else 1)
    a, b = tl.load(first, mask).to(tl.float32), tl.load(second, mask).to(tl.float32)
    tl.store(first, a * cos - b * sin, mask)
    tl.store(second, b * cos + a * sin, mask)


def _normalize(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    out: torch.Tensor,
    residual: torch.Tensor | None = None,
    offset: int = 0,
) -> torch.Tensor:
    """`x` is `[tokens, width]`, or `[tokens, heads, width]` if `out` is `x`."""
    width, columns = x.shape[-1], triton.next_power_of_2(x.shape[-1])
    rows, per_program = x.numel() // width, max(1, TILE // columns)
    heads, head_stride = (x.shape[1], x.stride(1)) if x.ndim == 3 else (1, 0)
    strides = (x.stride(0), head_stride, 0 if residual is None else residual.stride(0))
    _norm[(triton.cdiv(rows, per_program),)](
        *(x, residual, weight, out, rows, heads, *strides, out.stride(0), eps),
        *(width, offset, per_program, columns),
    )
    return out


def rmsnorm(x: torch.Tensor, weight: torch.Tensor, eps: float, offset: int = 0) -> torch.Tensor:
    rows = x.reshape(-1, x.shape[-1])
    return _normalize(rows, weight, eps, rows.new_empty(rows.shape), offset=offset).view(x.shape)


def fused_add_rmsnorm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float, offset: int = 0
) -> None:
    """Adds `x` to `residual`, and replaces `x` by the sum's norm. Both are `[tokens, width]`."""
    _normalize(x, weight, eps, x, residual, offset)


def qknorm(
    q: torch.Tensor, k: torch.Tensor, q_weight: torch.Tensor, k_weight: torch.Tensor, eps: float
) -> None:
    """In place, on `[tokens, heads, dim]`."""
    _normalize(q, q_weight, eps, q)
    _normalize(k, k_weight, eps, k)


def run_activation(x: torch.Tensor, out: torch.Tensor, kind: str) -> None:
    """`x` is `[tokens, 2 * width]`, with the gates first, and `out` is `[tokens, width]`."""
    size = out.numel()
    _gate[(triton.cdiv(size, TILE),)](x.contiguous(), out, size, out.shape[-1], kind, TILE)


def run_rope(
    in_halves: bool, q: torch.Tensor, k: torch.Tensor, table: torch.Tensor, positions: torch.Tensor
) -> None:
    """In place, on `[tokens, heads, dim]`. A row of `table` has the cosines and then the sines."""
    pairs = table.shape[1] // 2
    for x in (q, k):
        size = len(x) * x.shape[1] * pairs
        _rotate[(triton.cdiv(size, TILE),)](
            x, table, positions, size, x.shape[1], *x.stride()[:2], pairs, in_halves, TILE
        )


def rotary_embedding(
    positions: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    dim: int,
    table: torch.Tensor,
    in_halves: bool,
) -> None:
    """As `run_rope`, on `[tokens, heads * dim]`."""
    run_rope(in_halves, q.view(len(q), -1, dim), k.view(len(k), -1, dim), table, positions)


def store_cache(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    *limits: int,
) -> None:
    """Writes `[tokens, ...]` to the rows `slots` `[tokens]` of the caches."""
    k_cache[slots] = k.reshape(len(k), *k_cache.shape[1:])
    v_cache[slots] = v.reshape(len(v), *v_cache.shape[1:])


def weak_ref_tensor(x: torch.Tensor) -> torch.Tensor:
    """The same memory, without owning it, so that the prefill graphs can share one pool."""
    held = x.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        held.data_ptr(), x.device, held.nbytes()
    )
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())
