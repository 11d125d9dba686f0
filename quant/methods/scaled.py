"""Calibrated weights whose groups have a scale of one byte and no offset: integers, and NVFP4.

A group's scale has a sign, so its largest weight always gets the grid's longer side.
"""

import math
from collections.abc import Iterator
from typing import ClassVar

import torch

from quant import bits, grids
from quant.grids import FLOAT4, ROTATION_BLOCK, SIGNED, Grid, grouped
from quant.kernels import rotation
from quant.kernels.operand import slabs
from quant.methods import INTEGER
from quant.methods.base import StoredMatrix, WeightFormat, calibrated_slabs
from quant.methods.feedback import Feedback, Trials
from quant.moments import MEDIAN_DAMPING, damped, typical
from quant.packed import PackedWeight

ROTATION = "weight_rotation"
# Feedback moves a group's largest weight, and a trial may be wider than that.
HEADROOM = 1.25
# Before a rotation, a channel is scaled by these powers of its input's and its weights' moments.
INPUT_POWER, WEIGHT_POWER = 0.125, -0.25


class Scaled(WeightFormat):
    """Attributes:
    spans: the scales that a group tries, as shares of the one that just holds its largest weight.
    """

    is_calibrated = refits = True
    tables = "int8"
    shared = (ROTATION,)
    spans: ClassVar[tuple[float, ...]]

    def grid(self, unit: float | None, width: int) -> Grid:
        raise NotImplementedError

    def unit_for(self, largest: float) -> float:
        raise NotImplementedError

    def scales_for(self, grid: Grid, columns: torch.Tensor, spans: torch.Tensor) -> torch.Tensor:
        """Uint8 `[trials, ...]`, for a group `[group, ...]` and `spans` `[trials, 1...]`."""
        raise NotImplementedError

    def trials(self, grid: Grid, scales: torch.Tensor) -> Trials:
        """`scales` is `[trials, rows, 1]`."""
        return Trials(scales, *grid.step_and_zero(scales), (1 << grid.bits) - 1)

    def codes_of(self, levels: torch.Tensor) -> torch.Tensor:
        return levels.to(torch.uint8)

    def pack(
        self, dense: torch.Tensor, moment: torch.Tensor
    ) -> tuple[dict[str, torch.Tensor], Grid]:
        is_rotated = self.rotates and moment.numel() and not dense.shape[1] % ROTATION_BLOCK
        scales = _channel_scales(dense, moment) if is_rotated else None

        def rows_of(part: slice) -> torch.Tensor:
            rows = dense[part].to(moment.device)
            return rows if scales is None else rotation.mixed(rows / scales)

        largest = max(float(rows_of(part).abs().max()) for part in slabs(*dense.shape))
        grid = self.grid(self.unit_for(HEADROOM * largest or 1.0), self.bits or 0)
        if moment.numel():
            parts = (
                self._with_feedback(grid, rows_of(part), feedback)
                for part, feedback in calibrated_slabs(
                    dense, moment, lambda own: _feedback(own, scales, grid.group)
                )
            )
        else:
            parts = (self.nearest(grid, rows_of(part)) for part in slabs(*dense.shape))
        tensors = self.tensors_of(grid, parts)
        return tensors if scales is None else tensors | {ROTATION: scales.cpu()}, grid

    def nearest(self, grid: Grid, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The codes `[n, padded]` and scales `[n, groups, 1]` of `[n, inputs]`, rounded plainly."""
        columns = grouped(rows, grid.group).flatten(0, 1).T
        trials = self.trials(
            grid, self.scales_for(grid, columns, columns.new_ones(1, 1))[..., None]
        )
        levels = trials.nearest(trials.in_steps(columns), 0)[:, 0].T
        return self.codes_of(levels).reshape(len(rows), -1), trials.scales.view(len(rows), -1, 1)

    def _with_feedback(
        self, grid: Grid, rows: torch.Tensor, feedback: Feedback
    ) -> tuple[torch.Tensor, torch.Tensor]:
        spans = torch.tensor(self.spans, device=rows.device)[:, None]
        levels, scales = feedback.round(
            grouped(rows, grid.group).flatten(1),
            lambda _, wanted: self.trials(grid, self.scales_for(grid, wanted, spans)[..., None]),
        )
        return self.codes_of(levels), scales

    @staticmethod
    def tensors_of(
        grid: Grid, parts: Iterator[tuple[torch.Tensor, torch.Tensor]]
    ) -> dict[str, torch.Tensor]:
        """The stored tensors of some slabs' codes `[n, padded]` and scales `[n, groups, 1]`."""
        packed = ((bits.pack(codes, grid.bits).cpu(), x[..., 0].cpu()) for codes, x in parts)
        weight, scales = map(torch.cat, zip(*packed, strict=True))
        return {"weight": weight, "weight_scales": scales}

    def read(self, stored: StoredMatrix) -> PackedWeight:
        grid, columns = self.grid(stored.grid.unit, stored.grid.bits), stored.columns
        groups, size = stored.groups, grid.group * grid.bits // 8
        shard = slice(columns.start // grid.group, -(-columns.stop // grid.group))
        codes = stored.own_rows("weight", torch.uint8, groups * size).unflatten(1, (groups, size))
        scales = stored.own_rows("weight_scales", torch.uint8, groups)[:, shard, None]
        weight = PackedWeight(
            grid,
            (len(stored.rows), len(columns)),
            lambda rows: (bits.unpack(codes[rows, shard].flatten(1), grid.bits), scales[rows]),
            stored.device,
            stored.dtype,
        )
        if stored.is_rotated:
            whole = stored.tensor(ROTATION, torch.float32, stored.shape[1:])
            weight.rotation = whole[columns.start : columns.stop].to(stored.device, copy=True)
        return weight


class Integer(Scaled):
    """Each subclass packs one width, and reads any."""

    stored_as, group, can_rotate = INTEGER, 32, True

    def grid(self, unit: float | None, width: int) -> Grid:
        return Grid(width, self.group, unit, 1 << width - 1, SIGNED)

    def unit_for(self, largest: float) -> float:
        """A power of two, so that every step is exact in bfloat16, as an export stores it."""
        step = largest / 2 ** ((self.bits or 0) - 1) / grids.LARGEST_SIGNED
        return float(2.0 ** math.ceil(math.log2(step)))

    def scales_for(self, grid: Grid, columns: torch.Tensor, spans: torch.Tensor) -> torch.Tensor:
        lowest, highest = columns.amin(0), columns.amax(0)
        peak = torch.where(highest > -lowest, highest, lowest)
        return grids.signed_scale_code(peak * spans / (-grid.centre * (grid.unit or 1.0)))


class Int3(Integer):
    bits, layer_bits, rotates_by_default = 3, 3.35, True
    spans = (0.66, 0.72, 0.78, 0.84, 0.9, 0.96, 1.02, 1.1)


class Int4(Integer):
    bits, layer_bits = 4, 4.5
    spans = (0.82, 0.86, 0.9, 0.94, 0.98, 1.02, 1.06, 1.11)


class Int6(Integer):
    bits, spans = 6, (0.96, 1.0, 1.04, 1.09)


class Int8(Integer):
    bits, spans, refits = 8, (1.0, 1.05), False


class _Float4Trials(Trials):
    def nearest(self, wanted: torch.Tensor, column: int) -> torch.Tensor:
        return grids.nearest_e2m1(wanted)


class NVFP4(Scaled):
    """E2M1 codes in groups of 16, each with an E4M3 scale. The widest span puts the peak on 4."""

    bits, group = 4, 16
    spans = (0.88, 0.96, 1.04, 1.13, 1.25, 1.38, 1.5, 1.62)

    def grid(self, unit: float | None, width: int) -> Grid:
        return Grid(4, self.group, unit, 0, FLOAT4)

    def unit_for(self, largest: float) -> float:
        return float(2.0 ** math.ceil(math.log2(largest / grids.E2M1[-2] / grids.LARGEST_E4M3)))

    def scales_for(self, grid: Grid, columns: torch.Tensor, spans: torch.Tensor) -> torch.Tensor:
        peak = columns.abs().amax(0)
        return grids.e4m3_code(peak * spans / (grids.E2M1[-1] * (grid.unit or 1.0)))

    def trials(self, grid: Grid, scales: torch.Tensor) -> Trials:
        return _Float4Trials(scales, *grid.step_and_zero(scales), 0)

    def codes_of(self, levels: torch.Tensor) -> torch.Tensor:
        return grids.e2m1_code(levels)


def _feedback(moment: torch.Tensor, scales: torch.Tensor | None, group: int) -> Feedback:
    metric = damped(moment)
    if scales is not None:
        metric = rotation.mixed(rotation.mixed(metric.mul_(scales)).T * scales)
    return Feedback(metric, metric.diagonal(), group)


def _channel_scales(dense: torch.Tensor, moment: torch.Tensor) -> torch.Tensor:
    """`[inputs]`, which shrink an input's outliers and the weights' alike, with random signs."""
    weights = torch.zeros(dense.shape[1], device=moment.device)
    for part in slabs(*dense.shape):
        squares = dense[part].to(moment.device).float().square()
        weights += (squares / squares.mean(1, keepdim=True).clamp(min=1e-30)).sum(0)
    inputs = moment.diagonal(dim1=-2, dim2=-1).reshape(-1, len(weights)).mean(0)
    # A dead channel would get a scale without bounds.
    inputs, weights = ((x / typical(x)).clamp(MEDIAN_DAMPING, 1e6) for x in (inputs, weights))
    seeded = torch.Generator().manual_seed(0)
    signs = torch.randint(2, weights.shape, generator=seeded, device="cpu").to(weights) * 2 - 1
    return signs / (inputs**INPUT_POWER * weights**WEIGHT_POWER)
