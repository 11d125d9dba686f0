"""A mixture's experts on our linear kernel. The stock module keeps its gate, biases and norm."""

from collections.abc import Sequence
from typing import Any

import torch

from accel.hf.modules import HoldsWeights
from accel.probe.experts import ExpertLayout
from quant import kernels
from quant.weights import Weight

# A long prompt goes through in slices, since each token is copied for each of its experts.
_ROWS = 1024
_Stock: Any = HoldsWeights


class Experts(_Stock):
    """Mixed into the stock class. It follows the contract of transformers' `ExpertsInterface`."""

    layout: ExpertLayout

    def matrices_of(self, name: str) -> Sequence[Weight]:
        first = self.layout.experts * (name == "down_proj")
        return list(self.matrices[first : first + self.layout.experts])

    def forward(
        self,
        hidden: torch.Tensor,
        chosen: torch.Tensor | None = None,
        shares: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`hidden` is `[tokens, hidden]`; `chosen` and `shares` are `[tokens, top_k]`."""
        if hidden.is_cpu and hidden.dtype is not torch.float32:
            return self.forward(hidden.float(), chosen, shares).to(hidden.dtype)
        if chosen is None or shares is None:
            return self._weighted_inputs(hidden)
        if len(hidden) > _ROWS:
            slices = zip(*(x.split(_ROWS) for x in (hidden, chosen, shares)), strict=True)
            return torch.cat([self.forward(*part) for part in slices])
        experts, order = chosen.flatten().sort(stable=True)
        tokens = order // chosen.shape[1]
        out = self._run(hidden[tokens], experts) * shares.flatten()[order, None]
        return torch.zeros_like(hidden).index_add_(0, tokens, out.to(hidden.dtype))

    def _weighted_inputs(self, hidden: torch.Tensor) -> torch.Tensor:
        """Llama 4 gives each expert every token, times a share that is mostly zero."""
        rows, out = hidden.any(1).nonzero()[:, 0], torch.zeros_like(hidden)
        if len(rows):
            out[rows] = self._run(hidden[rows], rows // (len(hidden) // self.layout.experts))
        return out

    def _run(self, x: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        """`x` is `[n, hidden]`, and `experts` `[n]` is sorted."""
        used, counts = (part.tolist() for part in experts.unique_consecutive(return_counts=True))

        def project(name: str, rows: torch.Tensor) -> torch.Tensor:
            matrices, parts = self.matrices_of(name), zip(used, rows.split(counts), strict=True)
            out = torch.cat([kernels.linear(part, matrices[expert]) for expert, part in parts])
            bias = self._parameters.get(f"{name}_bias")
            return out if bias is None else out + bias[experts]

        inner = project(first := next(iter(self.shapes)), x)
        if first == "up_proj":
            inner = self.act_fn(inner)
        elif hasattr(self, "_apply_gate"):
            inner = self._apply_gate(inner)
        else:
            gate, up = inner.chunk(2, -1)
            inner = self.act_fn(gate) * up
        out = project("down_proj", inner)
        has_norm = getattr(self, "has_post_expert_norm", False)
        return self._apply_post_expert_norm(out, experts) if has_norm else out

    def export(self, name: str) -> torch.Tensor:
        stacked = torch.stack([matrix.dense() for matrix in self.matrices_of(name)])
        return stacked.mT.contiguous() if self.layout.is_transposed else stacked

    def assign(self, name: str, value: torch.Tensor) -> None:
        for matrix, part in zip(self.matrices_of(name), self.layout.upright(value), strict=True):
            matrix.assign(part)
