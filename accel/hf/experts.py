"""A mixture's experts, held in our kernels' layout."""

from collections.abc import Sequence
from typing import Any

import torch

from accel.hf.modules import HoldsWeights
from accel.runtime.experts import ExpertsInTurn
from quant import kernels
from quant.kernels.operand import Operand
from quant.weights import Weight

_Holder: Any = HoldsWeights


class Experts(ExpertsInTurn, _Holder):
    """Holds its weights: a matrix for each expert on a CPU, and else one for each packed stack."""

    def matrices_of(self, name: str) -> Sequence[Weight]:
        half = len(self.matrices) // 2
        return list(self.matrices[half:] if name == "down_proj" else self.matrices[:half])

    def stack_of(self, name: str) -> Operand:
        operand: Operand = self.matrices[int(name == "down_proj")].operand
        return operand

    def project(self, name: str, rows: torch.Tensor, counts: dict[int, int]) -> torch.Tensor:
        matrices, parts = self.matrices_of(name), rows.split(list(counts.values()))
        pairs = zip(counts, parts, strict=True)
        return torch.cat([kernels.linear(part, matrices[expert]) for expert, part in pairs])

    def export(self, name: str) -> torch.Tensor:
        rows = torch.cat([matrix.dense() for matrix in self.matrices_of(name)])
        return self.layout.upright(rows.unflatten(0, (self.layout.experts, -1))).contiguous()

    def assign(self, name: str, value: torch.Tensor) -> None:
        matrices, stack = self.matrices_of(name), self.layout.upright(value)
        for matrix, part in zip(matrices, stack.chunk(len(matrices)), strict=True):
            matrix.assign(part.flatten(0, 1))
