"""RRQ (arXiv 2608.04048): a 2-bit base, and three 2-bit residuals that each refine the sum so far.

Each stage cuts the cell of the one before into four, so its step is a quarter of that one's and it
needs no scales of its own. The first planes together are then the bits of one integer code, which
is about as fine as direct rounding to that width, and takes one product to multiply.
"""

from collections.abc import Sequence

import torch

from quant import bits
from quant.grids import cells, grouped

PLANE_BITS, PLANES = 2, 4


def encode(rows: torch.Tensor) -> tuple[list[torch.Tensor], torch.Tensor]:
    """The planes, each uint8 `[n, groups * 16]`, and scales `[n, groups, 2]` of `[n, inputs]`."""
    codes, scales = cells(grouped(rows))
    shifts = reversed(range(0, PLANES * PLANE_BITS, PLANE_BITS))
    return [bits.pack(codes >> shift & 3, PLANE_BITS) for shift in shifts], scales


def joined(planes: Sequence[torch.Tensor]) -> torch.Tensor:
    """The codes `[n, groups * 64]` of the first planes, each `[n, groups * 16]`."""
    codes = bits.unpack(planes[0], PLANE_BITS)
    for plane in planes[1:]:
        codes = codes << PLANE_BITS | bits.unpack(plane, PLANE_BITS)
    return codes
