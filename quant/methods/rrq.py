"""RRQ (arXiv 2608.04048): a 2-bit base, and three 2-bit residuals that each refine the sum so far.

Each stage cuts the cell of the one before into four, so its step is a quarter of that one's and it
needs no scales of its own. The first planes together are then the bits of one integer code, which
is about as fine as direct rounding to that width, and takes one product to multiply.
"""

from collections.abc import Sequence

import torch

from quant import bits
from quant.grids import Grid, cells, grouped
from quant.kernels.operand import slabs
from quant.methods.base import StoredMatrix, WeightFormat
from quant.packed import PackedWeight

PLANE_BITS, PLANES = 2, 4
# The first is named `weight`, so that a load without accel fails on its shape.
PLANE_NAMES = ("weight", "weight_residual1", "weight_residual2", "weight_residual3")


class RRQ(WeightFormat):
    widths = (2, 4, 6, 8)

    def pack(
        self, dense: torch.Tensor, moment: torch.Tensor
    ) -> tuple[dict[str, torch.Tensor], None]:
        encoded = (encode(dense[rows]) for rows in slabs(*dense.shape))
        parts = zip(*((*planes, scales) for planes, scales in encoded), strict=True)
        return dict(zip((*PLANE_NAMES, "weight_scales"), map(torch.cat, parts), strict=True)), None

    def read(self, stored: StoredMatrix) -> PackedWeight:
        group, groups, columns = stored.grid.group, stored.groups, stored.columns
        shard = slice(columns.start // group, -(-columns.stop // group))
        planes = [
            stored.own_rows(name, torch.uint8, groups * group // 4).unflatten(1, (groups, -1))
            for name in PLANE_NAMES[: stored.grid.bits // PLANE_BITS]
        ]
        scales = stored.own_rows("weight_scales", torch.float16, groups, 2)
        return PackedWeight(
            Grid(stored.grid.bits, group),
            (len(stored.rows), len(columns)),
            lambda rows: (joined([x[rows, shard].flatten(1) for x in planes]), scales[rows, shard]),
            stored.device,
            stored.dtype,
        )

    def unread(self, bits: int) -> Sequence[str]:
        return PLANE_NAMES[bits // PLANE_BITS :]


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
