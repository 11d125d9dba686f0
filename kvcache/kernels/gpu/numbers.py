"""Converts stored bits to tensor core operands.

Triton's interpreter refuses assembly and computes bfloat16 wrongly, so each has a plain fallback.
"""

import triton
import triton.language as tl

COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.constexpr_function
def integer_assembly(bits: int, field: int) -> str:
    """Four bytes to four int8. The field goes to the top of its byte, and is centred there."""
    spare = 8 - bits
    mask, flip = (0xFF << spare & 0xFF) * 0x01010101, (0x80 | 1 << spare >> 1) * 0x01010101
    # Table 0x6A is (a & b) ^ c.
    return f"shl.b32 $0, $1, {spare - field * bits}; lop3.b32 $0, $0, {mask}, {flip}, 0x6A;"


@triton.constexpr_function
def half_assembly(bits: int, field: int, is_bfloat16: bool) -> str:
    """Four bytes to four 16-bit floats, without a conversion (after Kim et al., arXiv 2211.10017).

    A byte, read as such a float, counts its smallest subnormal number. So a field stays where it
    is, and one multiply-add scales and centres it exactly.
    """
    name, mantissa, bias = ("bf16", 7, 127) if is_bfloat16 else ("f16", 10, 15)
    shift, both = field * bits, 0x00010001
    mask, gain = ((1 << bits) - 1 << shift) * both, (2 * bias - shift << mantissa) * both
    # The sign, exponent and fraction of `(1 - 2**bits) / 2 / half_unit`.
    fraction = (1 << bits - 1) - 1 << mantissa + 1 - bits
    centre = (0x8000 | bias + bits - 1 - mantissa << mantissa | fraction) * both
    steps = [
        f"prmt.b32 t, x, 0, {pair}; and.b32 t, t, {mask}; fma.rn.{name}x2 ${out}, t, g, c;"
        for out, pair in enumerate((0x4140, 0x4342))
    ]
    constants = f"mov.b32 g, {gain}; mov.b32 c, {centre};"
    return f"{{ .reg .b32 x, t, g, c; mov.b32 x, $2; {constants} {' '.join(steps)} }}"


@triton.constexpr_function
def half_unit(is_bfloat16: bool) -> float:
    """The inverse of the type's smallest subnormal number times its largest power of two."""
    return 2.0**6 if is_bfloat16 else 2.0**9


@triton.jit
def integer_levels(codes: tl.tensor, BITS: tl.constexpr, FIELD: tl.constexpr) -> tl.tensor:
    """`(code - (2**BITS - 1) / 2) * 2**(8 - BITS)` as int8; with 8 bits, `code - 128`."""
    if COMPILED:
        return tl.inline_asm_elementwise(
            integer_assembly(BITS, FIELD), "=r,r", [codes], tl.int8, is_pure=True, pack=4
        )
    else:
        code = (codes.to(tl.int32) >> FIELD * BITS) & (2**BITS - 1)
        return ((code << 8 - BITS) + (1 << 8 - BITS) // 2 - 128).to(tl.int8)


@triton.jit
def half_levels(
    codes: tl.tensor, BITS: tl.constexpr, FIELD: tl.constexpr, BFLOAT16: tl.constexpr
) -> tl.tensor:
    """`(code - (2**BITS - 1) / 2) / half_unit`, as an operand in float16 or bfloat16."""
    if COMPILED:
        levels = tl.inline_asm_elementwise(
            half_assembly(BITS, FIELD, BFLOAT16), "=r,=r,r", [codes], tl.float16, True, pack=4
        )
        return levels.to(tl.bfloat16, bitcast=True) if BFLOAT16 else levels
    else:
        code = (codes.to(tl.int32) >> FIELD * BITS) & (2**BITS - 1)
        level = (code - (2**BITS - 1) / 2) / half_unit(BFLOAT16)
        return level if BFLOAT16 else level.to(tl.float16)


@triton.jit
def bfloat16_bits(x: tl.tensor) -> tl.tensor:
    """Rounds float32 to the nearest bfloat16, ties to even, as int16."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16)


@triton.jit
def from_bfloat16_bits(bits: tl.tensor) -> tl.tensor:
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def load(at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Floats of any type as float32, and zero where masked."""
    if COMPILED or at.dtype.element_ty != tl.bfloat16:
        return tl.load(at, mask, 0).to(tl.float32)
    else:
        return from_bfloat16_bits(tl.load(at.to(tl.pointer_type(tl.int16)), mask, 0))


@triton.jit
def store(at: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """Rounds float32 `x` to the pointers' type."""
    if COMPILED or at.dtype.element_ty != tl.bfloat16:
        tl.store(at, x, mask)
    else:
        tl.store(at.to(tl.pointer_type(tl.int16)), bfloat16_bits(x), mask)


@triton.jit
def as_operand(x: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """float32 `x`, ready for a product with these pages. Codes meet it in bfloat16."""
    if LAYOUT.bits == 32:
        return x
    elif LAYOUT.is_float16:
        return x.to(tl.float16)
    elif COMPILED:
        return x.to(tl.bfloat16)
    else:
        return from_bfloat16_bits(bfloat16_bits(x))


@triton.jit
def load_floats(page: tl.tensor, at: tl.tensor, mask: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """The elements `at` of a page of floats, as an operand."""
    if LAYOUT.bits == 32:
        return tl.load(page.to(tl.pointer_type(tl.float32)) + at, mask, 0)
    elif LAYOUT.is_float16:
        return tl.load(page.to(tl.pointer_type(tl.float16)) + at, mask, 0)
    elif COMPILED:
        return tl.load(page.to(tl.pointer_type(tl.bfloat16)) + at, mask, 0)
    else:
        return from_bfloat16_bits(tl.load(page.to(tl.pointer_type(tl.int16)) + at, mask, 0))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the sigmoid would cancel, and Taylor's series is good to one rounding."""
    s = x * x
    series = x + x * s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835))))
    return tl.where(s > 0.09, 2 * tl.sigmoid(2 * tl.clamp(x, -20.0, 20.0)) - 1, series)


@triton.jit
def digits(x: tl.tensor) -> tl.tuple:
    """Rounds float32 `x`, at most `127 * 256` in size, to `256 * high + low`, both int8."""
    # Adding 1.5 * 2**23 leaves the integer in the low bits, at a quarter of a conversion's cost.
    whole = (x + (12582912.0 + 128.0)).to(tl.int32, bitcast=True)
    return (whole >> 8).to(tl.int8), (whole ^ 128).to(tl.int8)


@triton.jit
def bit_count(x: tl.tensor) -> tl.tensor:
    """For int32 that are not negative."""
    x = x - ((x >> 1) & 0x55555555)
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    x = (x + (x >> 4)) & 0x0F0F0F0F
    x += x >> 8
    return (x + (x >> 16)) & 0x3F
