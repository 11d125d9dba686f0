"""Shares a budget of parameters among matrices, by what each component is worth."""

import heapq
from collections.abc import Mapping
from typing import NamedTuple

import torch

from quant.weights import PANEL_OUTPUTS

# The kernels pad outputs to this, and every format's group divides it.
RANK_STEP = PANEL_OUTPUTS
# Factors that keep more of a matrix's parameters do not pay for their second product.
MOST_KEPT = 0.9


class Choice(NamedTuple):
    """A `rank` of 0 leaves the matrix whole."""

    rank: int
    parameters: int


def choices(outputs: int, inputs: int) -> list[Choice]:
    """By rising size."""
    most = int(MOST_KEPT * outputs * inputs / (outputs + inputs))
    ranks = range(RANK_STEP, most + 1, RANK_STEP)
    return [*(Choice(r, r * (outputs + inputs)) for r in ranks), Choice(0, outputs * inputs)]


def allot(
    shapes: Mapping[str, tuple[int, int]], spectra: Mapping[str, torch.Tensor], budget: float
) -> dict[str, int]:
    """Each matrix's rank. From the least ranks up, the step that gains most for its size is taken.

    Args:
        spectra: for each matrix that has a choice, `[min(shape)]`: what dropping each component
            costs, in descending order.
    """
    options = {name: choices(*shape) for name, shape in shapes.items()}
    chosen = {name: own[0] for name, own in options.items()}
    spare = budget - sum(choice.parameters for choice in chosen.values())
    # What is lost at each rank. A whole matrix loses nothing.
    losses = {name: [0, *x.flip(0).cumsum(0).flip(0)[1:].tolist()] for name, x in spectra.items()}
    steps: list[tuple[float, str, Choice]] = []

    def offer(name: str) -> None:
        now, lost = chosen[name], losses[name]
        found = [
            ((lost[choice.rank] - lost[now.rank]) / more, name, choice)
            for choice in options[name]
            if 0 < (more := choice.parameters - now.parameters) <= spare
        ]
        if found:
            heapq.heappush(steps, min(found))

    for name in spectra:
        offer(name)
    while steps:
        _, name, choice = heapq.heappop(steps)
        if (more := choice.parameters - chosen[name].parameters) <= spare:
            chosen[name], spare = choice, spare - more
        offer(name)
    return {name: choice.rank for name, choice in chosen.items()}
