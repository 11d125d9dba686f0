"""Rounding to 4 bits that passes each column's error on to the columns after it."""

import torch
import torch.nn.functional as F

from quant.grids import GROUP, Grid, scale_code, scale_of

# Each group tries this many scale codes, counting down from the one that clips nothing.
SCALE_TRIALS = 6
# Damping: the cost of an error in the metric's null space, where the mean cost is about 1.
MIN_COST = 1e-3


class Feedback:
    """An error e of a row costs `e @ metric @ e`, for `metric` `[inputs, inputs]`.

    The columns of most `importance` `[inputs]` are rounded first, without splitting groups.
    """

    def __init__(self, metric: torch.Tensor, importance: torch.Tensor) -> None:
        padding = -len(metric) % GROUP
        ranks = F.pad(importance, (0, padding)).view(-1, GROUP)
        self._groups = ranks.sum(1).argsort(descending=True, stable=True)
        within = ranks[self._groups].argsort(dim=1, descending=True, stable=True)
        self._order = (self._groups[:, None] * GROUP + within).flatten()
        costs = F.pad(metric, (0, padding, 0, padding))[self._order][:, self._order]
        costs.diagonal().add_(MIN_COST)
        lower = torch.linalg.cholesky(costs)
        self._upper = torch.linalg.cholesky(torch.cholesky_inverse(lower), upper=True).float()

    def round(self, groups: torch.Tensor, grid: Grid) -> tuple[torch.Tensor, torch.Tensor]:
        """The codes `[rows, groups * 64]` and scales `[rows, groups]` of `[rows, groups, 64]`."""
        columns, unit = groups.flatten(1).T[self._order].contiguous(), grid.unit or 1.0
        codes, rows = torch.empty_like(columns), torch.arange(len(groups), device=groups.device)
        scales = groups.new_empty(groups.shape[:2], dtype=torch.uint8)
        offsets = torch.arange(SCALE_TRIALS, device=groups.device)[:, None]
        for group, first in zip(self._groups, range(0, len(columns), GROUP), strict=True):
            block, later = slice(first, first + GROUP), slice(first + GROUP, None)
            widest = scale_code(columns[block].abs().amax(0) / grid.centre / unit).int()
            trials = (widest - offsets).clamp(min=0)
            steps = scale_of(trials) * unit
            values = (columns[block, None] / steps).flatten(1)
            found, errors = _round_group(values, self._upper[block, block], grid.centre)
            errors = errors.unflatten(1, steps.shape) * steps
            best = errors.square().sum(0).argmin(0)
            scales[:, group] = trials[best, rows].to(torch.uint8)
            codes[self._order[block]] = found.unflatten(1, steps.shape)[:, best, rows]
            columns[later].addmm_(self._upper[block, later].T, errors[:, best, rows], alpha=-1)
        return codes.T, scales


def _round_group(
    values: torch.Tensor, upper: torch.Tensor, centre: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes of `values` `[64, n]`, given in steps, and errors whose squares sum to the cost."""
    codes, errors = torch.empty_like(values), torch.empty_like(values)
    for at in range(len(values)):
        wanted = torch.addmv(values[at], errors[:at].T, upper[:at, at], alpha=-1) + centre
        codes[at] = wanted.round().clamp_(0, 15)
        errors[at] = (wanted - codes[at]) / upper[at, at]
    return codes, errors
