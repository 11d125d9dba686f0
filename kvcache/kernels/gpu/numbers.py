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
def half_assembly(bits: int, field: int) -> str:
    """Four bytes to four float16, without a conversion (kv4-hopper; Kim et al., arXiv 2211.10017).

    The field stays where it is, in the mantissa of a power of two whose last place there is 1.
    """
    shift, both = field * bits, 0x00010001
    mask, power = ((1 << bits) - 1 << shift) * both, (25 - shift << 10) * both
    centre = power | (1 << bits - 1 + shift) * both
    steps = [
        f"prmt.b32 t, x, 0, {pair}; lop3.b32 t, t, {mask}, {power}, 0xEA; sub.f16x2 ${out}, t, c;"
        for out, pair in enumerate((0x4140, 0x4342))
    ]
    return f"{{ .reg .b32 x, t, c; mov.b32 x, $2; mov.b32 c, {centre}; {' '.join(steps)} }}"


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
def half_levels(codes: tl.tensor, BITS: tl.constexpr, FIELD: tl.constexpr) -> tl.tensor:
    """`code - 2**(BITS - 1)` as float16."""
    if COMPILED:
        return tl.inline_asm_elementwise(
            half_assembly(BITS, FIELD), "=r,=r,r", [codes], tl.float16, is_pure=True, pack=4
        )
    else:
        code = (codes.to(tl.int32) >> FIELD * BITS) & (2**BITS - 1)
        return (code - 2 ** (BITS - 1)).to(tl.float16)


@triton.jit
def bfloat16_bits(x: tl.tensor) -> tl.tensor:
    """Rounds float32 to the nearest bfloat16, ties to even, as int16."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16)


@triton.jit
def from_bfloat16_bits(bits: tl.tensor) -> tl.tensor:
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def as_operand(x: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """float32 `x`, ready for a product with float pages of this width."""
    if BITS == 32:
        return x
    elif COMPILED:
        return x.to(tl.bfloat16)
    else:
        return from_bfloat16_bits(bfloat16_bits(x))


@triton.jit
def load_floats(page: tl.tensor, at: tl.tensor, mask: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The elements `at` of a page of floats, as an operand."""
    if BITS == 32:
        return tl.load(page.to(tl.pointer_type(tl.float32)) + at, mask, 0)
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
