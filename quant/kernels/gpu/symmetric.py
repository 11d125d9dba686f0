"""Dequantizes `SIGNED` and `FLOAT4` grids in registers, 32 inputs of a row at a time.

Their scales have five bits and their grids no offset. So one 16-bit multiply-add makes a pair of
weights, exactly for up to 4 bits, and the tensor cores' sums need no correction for each group.
"""

import triton
import triton.language as tl

from quant.grids import FLOAT4
from quant.kernels.gpu.codes import INTERPRETED, halves, masked_into
from quant.weights import PANEL_OUTPUTS, TILE_OUTPUTS

# The inputs that one thread decodes: whole words at every width, and whole groups.
RUN = tl.constexpr(32)
# `load_runs` gives the values over `unit` and this, which keeps them inside float16's range.
SHRINK = tl.constexpr(128.0)
_PANEL, _TILE = tl.constexpr(PANEL_OUTPUTS), tl.constexpr(TILE_OUTPUTS)
_FLOAT4, _BOTH = tl.constexpr(FLOAT4), tl.constexpr(0x10001)


@triton.jit
def load_runs(
    data: tl.tensor,
    scales: tl.tensor,
    output: tl.tensor,
    run: tl.tensor,
    groups: int,
    is_output: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    KIND: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """`[..., RUN]` in `DTYPE`, where `output` and `run` broadcast to `[...]`.

    A row has `groups` groups. Past them, and where not `is_output`, the values are zero.
    """
    GROUPS: tl.constexpr = RUN // GROUP
    group = run * GROUPS
    starts = data + (output // _TILE).to(tl.int64) * groups * (GROUP * BITS // 32 * _TILE)
    starts = starts + output % _TILE + run * (BITS * _TILE)
    words = ()
    for index in tl.static_range(BITS):
        is_stored = is_output & (group + index * GROUPS // BITS < groups)
        word = tl.load(starts + index * _TILE, is_stored, 0)
        words += (word.to(tl.uint32, bitcast=True),)  # type: ignore[assignment]
    step = _load_step(scales, output, group, groups, is_output, KIND)
    SHAPE: tl.constexpr = step.shape
    if GROUPS == 2:
        step = tl.join(step, _load_step(scales, output, group + 1, groups, is_output, KIND))
    else:
        step = tl.expand_dims(step, -1)
    step = tl.expand_dims(step, -1)
    if tl.float32 == DTYPE:
        ones = tl.full(step.shape, 1, tl.float32)
        levels = halves(_times(words, ones, BITS, KIND, tl.float16), tl.float16)
        values = levels.to(tl.float32) * tl.expand_dims(step, -1)
    else:
        values = halves(_times(words, step, BITS, KIND, DTYPE), DTYPE)
    return tl.reshape(values, SHAPE + (RUN,))  # noqa: RUF005 (Triton has no *)


@triton.jit
def _load_step(
    scales: tl.tensor,
    output: tl.tensor,
    group: tl.tensor,
    groups: int,
    is_output: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tensor:
    """A scale over `SHRINK`, as float32. It reads words, since Triton prefetches no less."""
    at = ((output // _PANEL).to(tl.int64) * groups + group) * (_PANEL // 4) + output % _PANEL // 4
    word = tl.load(scales.to(tl.pointer_type(tl.int32)) + at, is_output & (group < groups), 0)
    # Either kind is a float16 with fewer bits of exponent and mantissa.
    SHIFT: tl.constexpr = 7 if KIND == _FLOAT4 else 6
    GAIN: tl.constexpr = 2.0**8 if KIND == _FLOAT4 else 2.0**18
    half = word << 24 - output % 4 * 8 >> 24 - SHIFT & (0x8000 | 0x7F << SHIFT)
    return half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * (GAIN / SHRINK)


@triton.jit
def _times(
    words: tl.tuple, step: tl.tensor, BITS: tl.constexpr, KIND: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Pairs `[..., groups, pairs]` of levels times `step` `[..., groups, 1]`."""
    MANTISSA: tl.constexpr = DTYPE.fp_mantissa_width
    BIAS: tl.constexpr = DTYPE.exponent_bias
    SHAPE: tl.constexpr = words[0].shape + (step.shape[-2], RUN // 2 // step.shape[-2])  # noqa: RUF005
    if KIND == _FLOAT4:
        # E2M1's bits, as the lowest of the exponent and the highest of the mantissa.
        pairs = tl.reshape(_pairs(words, BITS, 12), SHAPE)
        signs = pairs & 0x8000 * _BOTH
        levels = masked_into(pairs >> 13 - MANTISSA, (7 << MANTISSA - 1) * _BOTH, signs)
        factor, offset = _twice(step * 2.0 ** (BIAS - 1), DTYPE), tl.zeros_like(pairs)
    elif BITS > MANTISSA:
        # bfloat16 holds seven bits above 128. The eighth chooses between -256 and -128.
        pairs, factor = tl.reshape(_pairs(words, BITS, 0), SHAPE), _twice(step, DTYPE)
        levels = masked_into(pairs, 0x7F * _BOTH, 0x4300 * _BOTH)
        centres = masked_into(pairs, 0x80 * _BOTH, 0xC380 * _BOTH)
        offset = _fma(centres, factor, tl.zeros_like(pairs), DTYPE)
    else:
        # At the mantissa's top, a code reads as 2^bits more. The centre is then 1.5 times a power
        # of two, and its product with the step is exact.
        AT: tl.constexpr = MANTISSA - BITS
        pairs, factor = tl.reshape(_pairs(words, BITS, AT), SHAPE), _twice(step, DTYPE)
        MASK: tl.constexpr = (1 << BITS) - 1 << AT
        levels = masked_into(pairs, MASK * _BOTH, (BIAS + BITS << MANTISSA) * _BOTH)
        offset = _twice(step * -(3 << BITS - 1), DTYPE)
    return _fma(levels, factor, offset, DTYPE)


@triton.jit
def _pairs(words: tl.tuple, BITS: tl.constexpr, AT: tl.constexpr) -> tl.tensor:
    """`[..., 2, 2, 2, 2]`, a run's pairs, with a code from bit `AT` on in each half, unmasked."""
    WIDTH: tl.constexpr = 4 if BITS == 3 else BITS
    if BITS == 3:
        last = _blend(words[0] >> 3, words[1] >> 2, 0x11111111)
        words += (_blend(last, words[2] >> 1, 0x33333333),)
    pairs = ()
    for bit in tl.static_range(0, 16 * WIDTH, WIDTH):
        pair = _shifted(words[bit // 16], AT - bit % 16)
        if bit % 16 + WIDTH > 16:
            rest = words[bit // 16 + 1] << AT + 16 - bit % 16
            pair = _blend(pair, rest, ((1 << AT + 16 - bit % 16) - 1) * _BOTH)
        pairs += (pair,)  # type: ignore[assignment]
    for level in tl.static_range(4):
        joined = ()
        for index in tl.static_range(8 >> level):
            joined += (tl.join(pairs[index], pairs[index + (8 >> level)]),)  # type: ignore
        pairs = joined
    return pairs[0]  # type: ignore[misc]


@triton.jit
def _shifted(x: tl.tensor, LEFT: tl.constexpr) -> tl.tensor:
    return x << LEFT if LEFT >= 0 else x >> -LEFT


@triton.jit
def _blend(first: tl.tensor, second: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    """The bits of `first` where `MASK` is set, and elsewhere those of `second`."""
    return (first ^ second) & MASK ^ second


@triton.jit
def _twice(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A word with `x` in both halves. `DTYPE` must hold `x` exactly."""
    if tl.bfloat16 == DTYPE:
        half = x.to(tl.uint32, bitcast=True) >> 16
    else:
        half = x.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.uint32)
    return half * _BOTH


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`a * b + c` in each half of these words, rounded once. Subnormals count."""
    if INTERPRETED:
        low = _narrow(_wide(a, DTYPE) * _wide(b, DTYPE) + _wide(c, DTYPE), DTYPE)
        high = _wide(a >> 16, DTYPE) * _wide(b >> 16, DTYPE) + _wide(c >> 16, DTYPE)
        result = low | _narrow(high, DTYPE) << 16
    else:
        KIND: tl.constexpr = "bf16x2" if tl.bfloat16 == DTYPE else "f16x2"
        result = tl.inline_asm_elementwise(
            f"fma.rn.{KIND} $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.uint32, True, 1
        )
    return result


@triton.jit
def _wide(word: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The low half as float32. The interpreter's own casts of bfloat16 are wrong."""
    if tl.bfloat16 == DTYPE:
        wide = (word << 16).to(tl.float32, bitcast=True)
    else:
        wide = word.to(tl.uint16).to(DTYPE, bitcast=True).to(tl.float32)
    return wide


@triton.jit
def _narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if tl.bfloat16 == DTYPE:
        word = x.to(tl.uint32, bitcast=True)
        word = word + 0x7FFF + (word >> 16 & 1) >> 16
    else:
        word = x.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.uint32)
    return word
