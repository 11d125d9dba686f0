"""Gives the matrices whose errors cost most a wider integer format, within a mean of bits.

A matrix's cost is the KL of plain rounding to second order, from the diagonals of its outputs'
Fisher information and of its inputs' moment. On SmolLM2-135M that overstates every cost about five
times, and ranks them nearly as the calibrated errors do.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from accel.compression.weights.dataflow import dataflow_of
from accel.compression.weights.dense_checkpoint import DenseCheckpoint
from accel.compression.weights.recipe import Recipe, UnpackableError
from accel.compression.weights.sensitivity import Sensitivity, sensitivities, spread
from accel.compression.weights.streamed import StreamedModel
from accel.compression.weights.workspace import Workspace, writing_in
from accel.errors import AccelError
from accel.utils.progress import Progress
from quant.grids import ROTATION_BLOCK, grouped
from quant.kernels.operand import slabs
from quant.methods import INTEGER_FORMATS, WEIGHT_FORMATS

# The rows of text that go through a backward pass.
ROWS = 4


class Widths:
    """Checks the recipe's `layer_bits` when it is made. Matrices that read one input share a width.

    Experts keep the recipe's format, since servers and exports want one for all of them.
    """

    def __init__(self, source: DenseCheckpoint, recipe: Recipe) -> None:
        self._source, self._recipe, kind = source, recipe, WEIGHT_FORMATS[str(recipe.weights)]
        own = INTEGER_FORMATS.index(str(recipe.weights))
        neighbours = INTEGER_FORMATS[max(0, own - 1) : own + 2]
        self._narrower, self._wider = neighbours[0], neighbours[-1]
        siblings = dataflow_of(source.checkpoint.anatomy, set(source.linears)).siblings
        self._groups = {names[0]: names for names in siblings.values()}
        weights = sum(math.prod(source.shape(name)) for name in source.linears)
        held = sum(self._bits([name], recipe.weights) for name in source.linears)
        if recipe.rotates:
            leaders = {siblings.get(name, (name,))[0] for name in source.linears}
            inputs = [source.shape(name)[1] for name in leaders]
            held += 32 * sum(count for count in inputs if not count % ROTATION_BLOCK)
        self._spare = (recipe.layer_bits or kind.layer_bits or 0) * weights - held
        if not recipe.layer_bits:
            self._spare = max(0, self._spare)
        least = held + sum(self._step(name, self._narrower) for name in self._groups)
        if held + self._spare < least:
            raise AccelError(
                f"layer_bits={recipe.layer_bits:g} is too few for weights={recipe.weights!r}: "
                f"{source.checkpoint.name} needs at least {math.ceil(100 * least / weights) / 100}"
            )
        most = (held + sum(self._step(name, self._wider) for name in self._groups)) / weights
        if (recipe.layer_bits or 0) > (most := math.ceil(100 * most) / 100):
            raise AccelError(
                f"layer_bits={recipe.layer_bits:g} is too many for weights={recipe.weights!r}: "
                f"{source.checkpoint.name} can use at most {most}"
            )

    def chosen(
        self,
        text: torch.Tensor,
        workspace: Workspace,
        place: tuple[torch.device, torch.dtype],
        progress: Progress,
    ) -> Recipe:
        """The recipe with its `exceptions`, from `text` `[rows, tokens]` or from `workspace`."""
        steps = [self._step(name, self._wider) for name in self._groups]
        if self._spare >= 0 and not any(0 < step <= self._spare for step in steps):
            return self._recipe
        if not (costs := workspace.load("costs")):
            names = [name for names in self._groups.values() for name in names]
            given = (StreamedModel(self._source, *place), names, spread(text, ROWS))
            with writing_in(workspace.folder):
                shown = partial(progress, "Measuring sensitivity")
                found = sensitivities(self._source, *given, workspace.folder, shown)
            costs = {
                leader: torch.stack([self._cost(name, found[name]) for name in names]).sum()
                for leader, names in self._groups.items()
            }
            workspace.save("costs", costs)
        formats = self._allot({name: float(cost) for name, cost in costs.items()})
        exceptions = {name: own for x, own in formats.items() for name in self._groups[x]}
        return replace(self._recipe, exceptions=exceptions)

    def _allot(self, costs: Mapping[str, float]) -> dict[str, str]:
        """By the first of each group. The cheapest are narrowed only if the mean asks for it."""
        order = sorted(costs, key=lambda x: -costs[x] / self._bits(self._groups[x], self._wider))
        spare, formats = self._spare, {}
        while spare < 0:
            formats[name := order.pop()] = self._narrower
            spare -= self._step(name, self._narrower)
        for name in order:
            if 0 < (step := self._step(name, self._wider)) <= spare:
                formats[name], spare = self._wider, spare - step
        return formats

    def _cost(self, name: str, sensitivity: Sensitivity) -> torch.Tensor:
        """`[]`, in proportion to the KL. A group's step follows its largest weight."""
        dense, group = self._source.matrix(name), WEIGHT_FORMATS[self._wider].group
        inputs = grouped(sensitivity.inputs[None], group).sum(2)[0]
        peaks = (grouped(dense[rows], group).abs().amax(2) for rows in slabs(*dense.shape))
        cost = torch.cat([own.square() @ inputs for own in peaks]) @ sensitivity.outputs
        if not cost.isfinite():
            raise UnpackableError(f"the model's activations or gradients at {name} are not finite")
        return cost

    def _step(self, leader: str, method: str) -> int:
        """The bits that a group gains in this format."""
        names = self._groups[leader]
        return self._bits(names, method) - self._bits(names, self._recipe.weights)

    def _bits(self, names: Sequence[str], method: str | None) -> int:
        kind, shapes = WEIGHT_FORMATS[str(method)], map(self._source.shape, names)
        return sum(m * -(-n // kind.group) * (kind.group * (kind.bits or 0) + 8) for m, n in shapes)
