"""Prepares two factors for rounding. `metric` is that of the inputs, `[inputs, inputs]`."""

import torch
import torch.nn.functional as F

from quant.moments import cholesky

# A component's scale moves by at most this factor, since a scale of one byte has little range.
MOST_SHIFT = 4.0
# Shares of a component's own moment, and of the mean one, that keep a regression well posed.
OWN_RIDGE, MEAN_RIDGE = 1e-3, 1e-8


def balanced(
    left: torch.Tensor, right: torch.Tensor, metric: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The same product of `[outputs, rank]` and `[rank, inputs]`, with each component's size
    spread evenly over its weights in `left` and its activations, since both are rounded in groups.
    """
    left, right = left * right.norm(dim=1), F.normalize(right, dim=1, eps=1e-30)
    activations = ((right @ metric) * right).sum(1).sqrt()
    shifts = (left.norm(dim=0) / activations).sqrt()
    shifts = (shifts / shifts.nanmedian()).nan_to_num(1).clamp(1 / MOST_SHIFT, MOST_SHIFT)
    return left / shifts, right * shifts[:, None]


def corrected(
    left: torch.Tensor, right: torch.Tensor, rounded: torch.Tensor, metric: torch.Tensor
) -> torch.Tensor:
    """`left` `[outputs, rank]`, moved to make up for `right` `[rank, inputs]` being `rounded`."""
    weighted = metric @ rounded.T
    thin = rounded @ weighted
    thin.diagonal().mul_(1 + OWN_RIDGE).add_(MEAN_RIDGE * thin.diagonal().mean() + 1e-30)
    lacking = (right - rounded) @ weighted
    return torch.addmm(left, left, torch.cholesky_solve(lacking.T, cholesky(thin)).T)
