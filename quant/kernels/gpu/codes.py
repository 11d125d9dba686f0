"""Reads the codes and scales of a grid that has an offset. `Operand`'s module has the layout.

In each function, `output` `[..., outputs, 1]` and `group` broadcast together, and `groups` is the
number in a row.
"""

import triton
import triton.language as tl

from quant.grids import SCALE_BIAS, SCALE_SHIFT
from quant.weights import PANEL_OUTPUTS, TILE_OUTPUTS

_PANEL, _TILE = tl.constexpr(PANEL_OUTPUTS), tl.constexpr(TILE_OUTPUTS)
_SCALE_SHIFT, _SCALE_BIAS = tl.constexpr(SCALE_SHIFT), tl.constexpr(SCALE_BIAS)
_BOTH_HALVES = tl.constexpr(0x10001)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def load_pairs(
    data: tl.tensor,
    output: tl.tensor,
    group: tl.tensor,
    groups: int,
    mask: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """Int32 `[..., outputs, n, GROUP / 2 / n]`, with a code in each half's low bits, unmasked."""
    WORDS: tl.constexpr = GROUP * BITS // 32
    starts = data + (output // _TILE).to(tl.int64) * groups * (WORDS * _TILE) + output % _TILE
    starts += group * (WORDS * _TILE)
    if BITS == 6:
        # Four pairs lie in two words: in the first 24 bits of their joined halves, or the last.
        quad = tl.arange(0, GROUP // 8)
        starts += (quad // 2 * 3 + quad % 2) * _TILE
        low = tl.expand_dims(tl.load(starts, mask, 0), -1)
        high = tl.expand_dims(tl.load(starts + _TILE, mask, 0), -1)
        shift = (quad % 2 * 8)[:, None] + tl.arange(0, 4)[None, :] * BITS
        in_low = tl.minimum(tl.maximum(16 - shift, 0), BITS)
        from_low = ((1 << in_low) - 1) * _BOTH_HALVES
        pairs = low >> shift & from_low | high << in_low >> tl.maximum(shift - 16, 0) & ~from_low
    else:
        words = tl.load(starts + tl.arange(0, WORDS) * _TILE, mask, 0)
        pairs = tl.expand_dims(words, -1) >> tl.arange(0, 16 // BITS) * BITS
    return pairs


@triton.jit
def as_floats(pairs: tl.tensor, BITS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    """`code + offset`, exactly and with a last axis for the pair, and that offset.

    A code goes into the mantissa of a power of two whose last place is 1, since conversions run at
    an eighth of the rate of other instructions (Kim et al., arXiv 2211.10017).
    """
    MASK: tl.constexpr = (1 << BITS) - 1
    if tl.float16 == DTYPE:
        # Left in, 1024 would cost the float32 sums too many digits.
        biased = masked_into(pairs, MASK * _BOTH_HALVES, 0x6400 * _BOTH_HALVES)
        codes, offset = halves(biased, DTYPE) - 1024, 0.0
    elif tl.bfloat16 == DTYPE and BITS < 8:
        biased = masked_into(pairs, MASK * _BOTH_HALVES, 0x4300 * _BOTH_HALVES)
        codes, offset = halves(biased, DTYPE), 128.0
    else:
        biased = masked_into(tl.join(pairs, pairs >> 16), MASK, 0x4B000000)
        codes, offset = (biased.to(tl.float32, bitcast=True) - 8388608.0).to(DTYPE), 0.0
    return codes, offset


@triton.jit
def ones_like(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """As `as_floats`. Triton lays out a joined operand differently, and would copy its partner."""
    ones = tl.full(pairs.shape, 1, tl.float32).to(DTYPE)
    return tl.join(ones, ones)


@triton.jit
def masked_into(x: tl.tensor, MASK: tl.constexpr, base: tl.tensor) -> tl.tensor:
    """`x & MASK ^ base`, which the compiler would make two instructions."""
    if INTERPRETED:
        x = x & MASK ^ base
    else:
        operands = [x, tl.full(x.shape, MASK, x.dtype), tl.zeros_like(x) + base]
        x = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0x6A;", "=r,r,r,r", operands, x.dtype, is_pure=True, pack=1
        )
    return x


@triton.jit
def halves(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(DTYPE, bitcast=True)


@triton.jit
def load_step_and_zero(
    scales: tl.tensor,
    output: tl.tensor,
    group: tl.tensor,
    groups: int,
    mask: tl.tensor,
    unit: tl.tensor | None,
    centre: float,
    BITS: tl.constexpr,
) -> tl.tuple:
    """As `Grid.step_and_zero`. It reads whole words, since Triton prefetches nothing smaller."""
    words = scales.to(tl.pointer_type(tl.int32))
    at, lane = (output // _PANEL).to(tl.int64) * groups + group, output % _PANEL
    if unit is not None:
        code = tl.load(words + at * (_PANEL // 4) + lane // 4, mask, 0) >> lane % 4 * 8 & 255
        step = ((code << _SCALE_SHIFT) + _SCALE_BIAS).to(tl.float32, bitcast=True)
        step *= tl.load(unit)
        zero = -centre * step
    else:
        words += at * _PANEL + lane // 2
        step = _half(tl.load(words + _PANEL // 2, mask, 0), lane % 2) * (1 / (1 << BITS))
        zero = _half(tl.load(words, mask, 0), lane % 2) + step * 0.5
    return step, zero


@triton.jit
def _half(word: tl.tensor, which: tl.tensor) -> tl.tensor:
    return (word >> which * 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
