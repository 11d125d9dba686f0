"""ARCHead (arXiv 2608.02703): a low-rank core, an INT4 residual, and a low-rank correction of the
error in the metric of the head's inputs.

The head is only ever read a slab of rows at a time, through `Rows`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from quant import bits
from quant.grids import GROUP, LARGEST_SCALE, Grid, cells, grouped, scale_code, scale_of
from quant.head import Head, LowRank
from quant.kernels.operand import slabs
from quant.methods.base import StoredMatrix, WeightFormat
from quant.methods.feedback import Feedback, Trials
from quant.packed import PackedWeight
from quant.weights import Weight

# The core and the correction share this rank. On SmolLM2-135M, our core of 4 has slightly lower KL.
RANK, PUBLISHED_CORE_RANK, CORE_RANK = 16, 10, 4
LEFT_GRID = Grid(8, RANK)
EXTRA_COLUMNS = 10
METRIC_POWER = 0.75
# Shares of the mean diagonal that are added to the second moment.
METRIC_DAMPING, FEEDBACK_DAMPING = 1e-3, 0.1
# Each group tries this many scale codes, counting down from the one that clips nothing.
SCALE_TRIALS = 6
# The cost of an error in the metric's null space, where the mean cost is about 1.
MIN_COST = 1e-3
# The stored names of `Packed`'s tensors.
NAMES = ("weight", "weight_scales", "weight_left", "weight_left_scales", "weight_right")

# Gives float32 `[n, inputs]` on the CPU, where a head is packed.
Rows = Callable[[slice], torch.Tensor]


class Source(NamedTuple):
    rows: Rows
    outputs: int
    inputs: int

    def slabs(self) -> list[slice]:
        return list(slabs(self.outputs, self.inputs))

    def times(self, matrix: torch.Tensor) -> torch.Tensor:
        """`[outputs, k]` for `matrix` `[inputs, k]`."""
        return torch.cat([self.rows(slab) @ matrix for slab in self.slabs()])

    def left_times(self, matrix: torch.Tensor) -> torch.Tensor:
        """`[k, inputs]` for `matrix` `[k, outputs]`."""
        return torch.stack([matrix[:, slab] @ self.rows(slab) for slab in self.slabs()]).sum(0)

    def minus(self, other: Rows) -> "Source":
        return self._replace(rows=lambda slab: self.rows(slab) - other(slab))

    def largest(self) -> float:
        return max(float(self.rows(slab).abs().max()) for slab in self.slabs()) or 1.0


class Packed(NamedTuple):
    """The matrix is the nibbles' values plus `left @ right`.

    Attributes:
        nibbles: uint8 `[outputs, groups * 32]`, and `scales` `[outputs, groups, 1]`, on `grid`.
        left: `[outputs, 16]`, float16, or uint8 on `LEFT_GRID` with `left_scales`.
        right: float32 `[16, inputs]`.
    """

    grid: Grid
    nibbles: torch.Tensor
    scales: torch.Tensor
    left: torch.Tensor | None = None
    left_scales: torch.Tensor | None = None
    right: torch.Tensor | None = None

    def residual(self, inputs: int) -> Rows:
        def rows(slab: slice) -> torch.Tensor:
            return self.grid.decode(bits.unpack(self.nibbles[slab], 4), self.scales[slab])[
                :, :inputs
            ]

        return rows


class Int4Head(WeightFormat):
    def recipe(self, head: Source, moment: torch.Tensor) -> Packed:
        return plain_int4(head)

    def read_left(self, stored: StoredMatrix) -> Weight | None:
        return None

    def pack(
        self, dense: torch.Tensor, moment: torch.Tensor
    ) -> tuple[dict[str, torch.Tensor], Grid]:
        packed = self.recipe(Source(lambda rows: dense[rows].float(), *dense.shape), moment.cpu())
        return {k: x for k, x in zip(NAMES, packed[1:], strict=True) if x is not None}, packed.grid

    def read(self, stored: StoredMatrix) -> Head:
        nibbles = stored.own_rows("weight", torch.uint8, stored.groups * stored.grid.group // 2)
        scales = stored.own_rows("weight_scales", torch.uint8, stored.groups, 1)
        head = Head(
            stored.grid._replace(bits=4),
            (len(stored.rows), len(stored.columns)),
            lambda rows: (bits.unpack(nibbles[rows], 4), scales[rows]),
            stored.device,
            stored.dtype,
        )
        if left := self.read_left(stored):
            right = stored.tensor("weight_right", torch.float32, (RANK, stored.shape[1]))
            head.low_rank = LowRank(left, right.to(stored.device, copy=True))
        return head


class ARCHead(Int4Head):
    is_calibrated = True

    def recipe(self, head: Source, moment: torch.Tensor) -> Packed:
        return with_feedback(head, moment)

    def read_left(self, stored: StoredMatrix) -> Weight:
        codes = stored.own_rows("weight_left", torch.uint8, RANK)
        scales = stored.own_rows("weight_left_scales", torch.float16, 1, 2)
        shape, place = (len(codes), RANK), (stored.device, stored.dtype)
        return PackedWeight(LEFT_GRID, shape, lambda rows: (codes[rows], scales[rows]), *place)


class PublishedARCHead(ARCHead):
    def recipe(self, head: Source, moment: torch.Tensor) -> Packed:
        return as_published(head, moment)

    def read_left(self, stored: StoredMatrix) -> Weight:
        left = stored.own_rows("weight_left", torch.float16, RANK)
        return Weight(left if stored.device.type == "cpu" else left.to(stored.device, stored.dtype))


def with_feedback(head: Source, moment: torch.Tensor) -> Packed:
    """Our recipe, for the second moment `[inputs, inputs]` of the head's inputs.

    Each column's rounding error is passed on to the later ones, as in GPTQ (arXiv 2210.17323). The
    correction's directions are chosen first, so that the rounding can leave its errors in them.
    """
    core_left, core = _low_rank(head, CORE_RANK, iterations=2)
    residual = head.minus(lambda slab: core_left[slab] @ core)
    metric, right = _damped(moment, FEEDBACK_DAMPING), core.double()
    strongest = torch.linalg.eigh(metric - _fit(metric, right) @ right @ metric).eigenvectors
    right = torch.cat((right, strongest[:, CORE_RANK - RANK :].T))
    fit = _fit(metric, right)
    costs = metric - fit @ right @ metric + MIN_COST * torch.eye(len(metric), device=metric.device)
    feedback = Feedback(costs, moment.diagonal(), GROUP)

    grid = Grid(4, GROUP, residual.largest() / 7.5 / LARGEST_SCALE, 7.5)
    packed = _quantize(grid, residual, lambda rows: _round_with(feedback, rows, grid))
    left, right = head.minus(packed.residual(head.inputs)).times(fit.float()), right.float()
    # A row's columns share one scale, so normalise them to the same RMS.
    sizes = left.square().mean(0).sqrt().clamp(min=1e-20)
    codes, scales = cells(grouped(left / sizes, RANK))
    return packed._replace(left=codes, left_scales=scales, right=right * sizes[:, None])


def as_published(head: Source, moment: torch.Tensor) -> Packed:
    """The paper's recipe, for comparison. Its rounded left factors are kept in float16."""
    core_left, core = _low_rank(head, PUBLISHED_CORE_RANK, iterations=0)
    residual = head.minus(lambda slab: core_left[slab] @ core)
    grid = Grid(4, GROUP, residual.largest() / 7 / 15, 8)
    packed = _quantize(grid, residual, lambda rows: _round(rows, grid, whole_scales=True))
    first_left, first = _symmetric(core_left.T, 5, GROUP).T, _symmetric(core, 8, 32)
    error = head.minus(packed.residual(head.inputs)).minus(lambda slab: first_left[slab] @ first)
    second_left, second = _correction(error, moment)

    steps = second_left.abs().amax(1, keepdim=True) / 127
    unit = float(steps.max()) / 127 or 1.0
    steps = (steps / unit).round().clamp(1, 127) * unit
    second_left = (second_left / steps).round().clamp(-127, 127) * steps
    left = torch.cat((first_left, second_left), 1)
    right = torch.cat((first, _symmetric(second, 8, head.inputs)))
    sizes = left.abs().amax(0).clamp(min=1e-20)
    return packed._replace(left=(left / sizes).half(), right=right * sizes[:, None])


def plain_int4(head: Source) -> Packed:
    """Symmetric rounding to nearest and nothing else, for comparison."""
    grid = Grid(4, GROUP, head.largest() / 7 / LARGEST_SCALE, 8)
    return _quantize(grid, head, lambda rows: _round(rows, grid, whole_scales=False))


def _quantize(
    grid: Grid, source: Source, rounded: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
) -> Packed:
    groups = -(-source.inputs // GROUP)
    nibbles = torch.empty(source.outputs, groups * GROUP // 2, dtype=torch.uint8, device="cpu")
    scales = nibbles.new_empty(source.outputs, groups, 1)
    for slab in source.slabs():
        codes, scales[slab, :, 0] = rounded(grouped(source.rows(slab)))
        nibbles[slab] = bits.pack(codes.to(torch.uint8), 4)
    return Packed(grid, nibbles, scales)


def _round_with(
    feedback: Feedback, groups: torch.Tensor, grid: Grid
) -> tuple[torch.Tensor, torch.Tensor]:
    def propose(columns: torch.Tensor, wanted: torch.Tensor) -> Trials:
        widest = scale_code(wanted.abs().amax(0) / grid.centre / (grid.unit or 1.0)).int()
        offsets = torch.arange(SCALE_TRIALS, device=wanted.device)[:, None]
        scales = (widest - offsets).clamp(min=0).to(torch.uint8)[..., None]
        return Trials(scales, *grid.step_and_zero(scales), 15)

    codes, scales = feedback.round(groups.flatten(1), propose)
    return codes, scales[..., 0]


def _round(
    groups: torch.Tensor, grid: Grid, whole_scales: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    unit = grid.unit or 1.0
    wanted = groups.abs().amax(2) / 7 / unit
    scales = scale_code(wanted.round() if whole_scales else wanted)
    codes = (groups / (scale_of(scales) * unit)[..., None]).round().clamp(-7, 7) + grid.centre
    return codes.flatten(1), scales


def _fit(metric: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`[inputs, rank]`, mapping a row to its least-squares weights on `right` `[rank, inputs]`."""
    weighted = metric @ right.T
    return weighted @ torch.linalg.pinv(right @ weighted, hermitian=True)


def _damped(moment: torch.Tensor, share: float) -> torch.Tensor:
    unit = moment.double() / moment.diagonal().mean().clamp(min=1e-30)
    return unit + share * torch.eye(len(moment), device=moment.device)


def _correction(error: Source, moment: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    values, vectors = torch.linalg.eigh(_damped(moment, METRIC_DAMPING))
    metric = ((vectors * values**METRIC_POWER) @ vectors.T).float()
    left, right = _low_rank(error, RANK - PUBLISHED_CORE_RANK, 0, metric)
    return left, ((right.double() @ vectors * values**-METRIC_POWER) @ vectors.T).float()


def _low_rank(
    source: Source, rank: int, iterations: int, metric: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """A randomised SVD of the matrix times `metric`, with the singular values on the left."""
    metric = torch.eye(source.inputs, device="cpu") if metric is None else metric
    seeded = torch.Generator().manual_seed(0)
    probe = torch.randn(source.inputs, rank + EXTRA_COLUMNS, generator=seeded, device="cpu")
    for _ in range(iterations + 1):
        basis = torch.linalg.qr(source.times(metric @ probe)).Q
        small, values, right = torch.linalg.svd(source.left_times(basis.T) @ metric, False)
        probe = right.T
    return basis @ (small * values)[:, :rank], right[:rank]


def _symmetric(rows: torch.Tensor, width: int, group: int) -> torch.Tensor:
    groups, top = grouped(rows, group), (1 << width - 1) - 1
    step = (groups.abs().amax(2, keepdim=True) / top).half().float().clamp(min=2**-24)
    return ((groups / step).round().clamp(-top, top) * step).flatten(1)[:, : rows.shape[1]]
