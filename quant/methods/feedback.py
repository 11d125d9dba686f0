"""Rounding that passes each column's error on to the columns after it.

This is GPTQ (arXiv 2210.17323) in QuIP's LDL form (arXiv 2307.13304), which needs no inverse. Each
group is rounded on several grids at once, and keeps the one that costs least after the feedback.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from quant.moments import cholesky

# Earlier columns' errors reach this many columns in one product.
BLOCK = 256


class Trials:
    """The grids that one group of some rows is tried on. A level stands for `zero + step * level`.

    Args:
        scales: `[trials, rows, parts]`, as they are stored.
        step, zero: `[trials, rows]`. No step is zero.
        top: the highest level. The lowest is 0.
    """

    def __init__(
        self, scales: torch.Tensor, step: torch.Tensor, zero: torch.Tensor, top: int
    ) -> None:
        self.scales, self.step, self.zero, self.top = scales, step, zero, top

    def in_steps(self, columns: torch.Tensor) -> torch.Tensor:
        """`[n, trials, rows]`, the unrounded levels of `columns` `[n, rows]`."""
        return (columns[:, None] - self.zero).div_(self.step)

    def nearest(self, wanted: torch.Tensor, column: int) -> torch.Tensor:
        """The levels for `wanted` `[trials, rows]`, which is this column of the group."""
        return wanted.round().clamp_(0, self.top)

    def add_costs(self, costs: torch.Tensor, levels: torch.Tensor) -> None:
        """May add to the squared errors in steps. Both are `[group, trials, rows]`."""


# Takes a group's column indices `[group]`, and its values after the feedback, `[group, rows]`.
Proposer = Callable[[torch.Tensor, torch.Tensor], Trials]


class Feedback:
    """An error e of a row costs `e @ metric @ e`, for `metric` `[inputs, inputs]`.

    The columns of most `importance` `[inputs]` are rounded first, without splitting groups.
    """

    def __init__(self, metric: torch.Tensor, importance: torch.Tensor, group: int) -> None:
        padding, self._group = -len(metric) % group, group
        ranks = F.pad(importance, (0, padding)).view(-1, group)
        self._groups = ranks.sum(1).argsort(descending=True, stable=True)
        within = ranks[self._groups].argsort(dim=1, descending=True, stable=True)
        self._order = (self._groups[:, None] * group + within).flatten()
        if padding:
            # The padding multiplies zeros, so its errors are all but free.
            free = metric.new_ones(padding) * metric.diagonal().min() * 1e-3
            metric = torch.block_diag(metric, free.diag())
        backwards = self._order.flip(0)
        upper = cholesky(metric[backwards[:, None], backwards]).flip(0, 1).float()
        self._costs = upper.diagonal().square()
        # Row j has the share of each earlier column's error that column j makes up for.
        self._shares = upper.div_(upper.diagonal().clone()).T.contiguous()

    def round(self, rows: torch.Tensor, propose: Proposer) -> tuple[torch.Tensor, torch.Tensor]:
        """The levels `[n, padded]` and scales `[n, groups, parts]` of `rows` `[n, padded]`."""
        errors = rows.T[self._order]
        levels, scales = torch.empty_like(errors), []
        for start in range(0, len(errors), BLOCK):
            block = slice(start, start + BLOCK)
            wanted = torch.addmm(errors[block], self._shares[block, :start], errors[:start])
            for first, own in enumerate(wanted.split(self._group)):
                first = start + first * self._group
                at = slice(first, first + self._group)
                own.addmm_(self._shares[at, start:first], errors[start:first])
                trials = propose(self._order[at], own)
                found, best = self._try(trials, errors[at], own, at)
                levels[at] = found.take_along_dim(best[None], 1)[:, 0]
                step, zero = (x.take_along_dim(best, 0) for x in (trials.step, trials.zero))
                errors[at] -= torch.addcmul(zero, levels[at], step)
                scales.append(trials.scales.take_along_dim(best[..., None], 0)[0])
        return levels[self._order.argsort()].T, torch.stack(scales, 1)[:, self._groups.argsort()]

    def _try(
        self, trials: Trials, weights: torch.Tensor, wanted: torch.Tensor, at: slice
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each trial's levels `[group, trials, rows]`, and each row's best trial `[1, rows]`."""
        errors, wanted = trials.in_steps(weights), trials.in_steps(wanted)
        earlier, found = errors.flatten(1).T, []
        for column, (shares, own) in enumerate(zip(self._shares[at, at], wanted, strict=True)):
            own.view(-1).addmv_(earlier[:, :column], shares[:column])
            found.append(trials.nearest(own, column))
            errors[column].sub_(found[-1])
        levels = torch.stack(found)
        trials.add_costs(costs := wanted.sub_(levels).square_(), levels)
        totals = (self._costs[at] @ costs.flatten(1)).view_as(trials.step) * trials.step.square()
        return levels, totals.argmin(0, keepdim=True)
