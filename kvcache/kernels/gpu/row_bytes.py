"""Where the bytes of a token's stored row lie in its page, for kernels that move rows."""

import triton
import triton.language as tl

from kvcache.quantization.codecs import PAGE_TOKENS
from kvcache.quantization.layout import Pages

PAGE = tl.constexpr(PAGE_TOKENS)


def row_layout(pages: Pages) -> tuple[int, int, int, int]:
    """The bytes of a row's codes, of the row and of a piece of it, and the tokens interleaved.

    See `kvcache.quantization.layout`.
    """
    bits, row = pages.codec.bits, pages.codec.row_bytes(pages.dim)
    codes = pages.dim * bits // 8
    if pages.holds_keys:
        return codes, row, 4 if bits < 8 else bits // 8, PAGE_TOKENS
    return codes, row, 1 if bits < 8 else codes, 4


@triton.jit
def row_addresses(
    data: tl.tensor, pages: tl.tensor, slots: tl.tensor, byte: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    """`[tokens, bytes]`: where these bytes `[1, bytes]` of these rows are."""
    codes: tl.constexpr = LAYOUT[0]
    row: tl.constexpr = LAYOUT[1]
    piece: tl.constexpr = LAYOUT[2]
    together: tl.constexpr = LAYOUT[3]
    slot = (slots % PAGE)[:, None]
    code = (slot - slot % together) * codes + (byte // piece * together + slot % together) * piece
    scale = (byte - byte % 2) * PAGE + 2 * slot + byte % 2
    within = tl.where(byte < codes, code + byte % piece, scale)
    return data + pages.to(tl.int64)[:, None] * (PAGE * row) + within
