"""RRQ (arXiv 2608.04048): a 2-bit base, and three 2-bit residuals that each refine the sum so far.

Each stage cuts the cell of the one before into four, so its step is a quarter of that one's and it
needs no scales of its own. The first planes together are then the bits of one integer code, which
is about as fine as direct rounding to that width, and takes one product to multiply.

Calibration rounds the widths in turn, from 4 bits up, each with its own error feedback. As in
MatGPTQ, a code answers for all widths: it leaves a weight's own cell only if the feedback gains
more than the finer widths lose.
"""

from collections.abc import Sequence

import torch

from quant import bits
from quant.grids import GROUP, Grid, cell_scales, cells, grouped
from quant.kernels.operand import slabs
from quant.methods.base import StoredMatrix, WeightFormat, calibrated_slabs
from quant.methods.feedback import Feedback, Trials
from quant.moments import damped
from quant.packed import PackedWeight

PLANE_BITS, PLANES = 2, 4
# The first is named `weight`, so that a load without accel fails on its shape.
PLANE_NAMES = ("weight", "weight_residual1", "weight_residual2", "weight_residual3")
# 2 bits ruin a model in any case, so they get no say.
FIRST_CALIBRATED = 4
# What a finer width's squared error counts for, by the number of finer widths.
FINER_WEIGHTS = (0.0, 3.0, 12.0)
# How far each end of a group's range is moved out, as shares of the range. Only a last width clips.
MARGINS, LAST_MARGINS = (-0.004, 0.016, 0.036), (-0.05, -0.01, 0.03)


class RRQ(WeightFormat):
    is_calibrated = True
    widths = (2, 4, 6, 8)

    def pack(
        self, dense: torch.Tensor, moment: torch.Tensor
    ) -> tuple[dict[str, torch.Tensor], None]:
        width = self.max_bits or max(self.widths)
        if moment.numel():
            encoded = (
                _with_feedback(dense[rows].to(moment.device), feedback, width)
                for rows, feedback in calibrated_slabs(dense, moment, _feedback)
            )
        else:
            encoded = (encode(dense[rows]) for rows in slabs(*dense.shape))
        count = width // PLANE_BITS
        parts = zip(*((*planes[:count], scales) for planes, scales in encoded), strict=True)
        names = (*PLANE_NAMES[:count], "weight_scales")
        return dict(zip(names, map(torch.cat, parts), strict=True)), None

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
    return planes_of(codes, PLANES * PLANE_BITS), scales


def planes_of(codes: torch.Tensor, width: int) -> list[torch.Tensor]:
    """The planes, each `[n, groups * 16]`, of uint8 `codes` `[n, groups * 64]` of `width` bits."""
    shifts = reversed(range(0, width, PLANE_BITS))
    return [bits.pack(codes >> shift & 3, PLANE_BITS) for shift in shifts]


def joined(planes: Sequence[torch.Tensor]) -> torch.Tensor:
    """The codes `[n, groups * 64]` of the first planes, each `[n, groups * 16]`."""
    codes = bits.unpack(planes[0], PLANE_BITS)
    for plane in planes[1:]:
        codes = codes << PLANE_BITS | bits.unpack(plane, PLANE_BITS)
    return codes


class _NestedTrials(Trials):
    """Args:
    weights: `[group, rows]`, before any feedback.
    coarser: `[group, rows]`, the codes of the width before, which these must refine.
    finer: the number of widths after this one.
    """

    def __init__(
        self,
        scales: torch.Tensor,
        width: int,
        weights: torch.Tensor,
        coarser: torch.Tensor | None,
        finer: int,
    ) -> None:
        super().__init__(scales, *Grid(width).step_and_zero(scales), (1 << width) - 1)
        self._exact, self._weight = self.in_steps(weights), FINER_WEIGHTS[finer]
        lowest = torch.zeros_like(weights)[:, None] if coarser is None else 4 * coarser[:, None]
        highest = lowest + (self.top if coarser is None else 3)
        own = self._exact.round().clamp_(lowest, highest)
        # A neighbour's cell wins once the wanted value is past their border by this much more.
        up = (own + 0.5 - self._exact).square_().mul_(self._weight / 2)
        down = (own - 0.5 - self._exact).square_().mul_(self._weight / 2)
        self._own, self._up, self._down = own, own + 0.5 + up, own - 0.5 - down
        self._lowest, self._highest = lowest, highest

    def nearest(self, wanted: torch.Tensor, column: int) -> torch.Tensor:
        if self._weight:
            levels = self._own[column] + (wanted > self._up[column])
            levels -= (wanted < self._down[column]).float()
        else:
            levels = wanted.round()
        return levels.clamp_(self._lowest[column], self._highest[column])

    def add_costs(self, costs: torch.Tensor, levels: torch.Tensor) -> None:
        outside = (self._exact - levels).abs_().sub_(0.5).clamp_(min=0)
        costs.addcmul_(outside, outside, value=self._weight)


def _feedback(moment: torch.Tensor) -> Feedback:
    return Feedback(damped(moment), moment.diagonal(), GROUP)


def _with_feedback(
    rows: torch.Tensor, feedback: Feedback, last: int
) -> tuple[list[torch.Tensor], torch.Tensor]:
    rows = grouped(rows).flatten(1)
    first, *later = range(min(FIRST_CALIBRATED, last), last + 1, PLANE_BITS)
    margins = rows.new_tensor(MARGINS if later else LAST_MARGINS)
    below, above = torch.cartesian_prod(margins, margins).T[..., None]

    def propose(columns: torch.Tensor, wanted: torch.Tensor) -> Trials:
        weights = rows.T[columns]
        lowest, highest = (weights if later else wanted).aminmax(dim=0)
        span = (highest - lowest).clamp(min=2.0**-20)
        scales = cell_scales(lowest - below * span, highest + above * span)
        scales[1].clamp_(min=2.0**-20)
        return _NestedTrials(torch.stack(scales, 2), first, weights, None, len(later))

    codes, scales = feedback.round(rows, propose)
    for width in later:
        codes = _refined(rows, feedback, codes, scales, width, (last - width) // PLANE_BITS)
    return planes_of(codes.to(torch.uint8).cpu(), last), scales.cpu()


def _refined(
    rows: torch.Tensor,
    feedback: Feedback,
    coarser: torch.Tensor,
    scales: torch.Tensor,
    width: int,
    finer: int,
) -> torch.Tensor:
    """The codes `[n, padded]` of one more plane, given the `coarser` ones and their `scales`."""

    def propose(columns: torch.Tensor, wanted: torch.Tensor) -> Trials:
        own = scales[:, columns[:1] // GROUP].transpose(0, 1)
        return _NestedTrials(own, width, rows.T[columns], coarser.T[columns], finer)

    return feedback.round(rows, propose)[0]
