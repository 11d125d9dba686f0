"""A mixture's experts on our kernels. The stock module keeps its gate, biases and norm."""

from collections.abc import Callable
from typing import Any

import torch

from accel.probe.experts import ExpertLayout
from quant.kernels.grouped_linear import dense_stack, grouped_linear, route
from quant.kernels.operand import Operand

# A long prompt goes through in slices, since each token is copied for each of its experts.
_CPU_ROWS, _GPU_ROWS = 1024, 4096
_Stock: Any = object


class GroupedExperts(_Stock):
    """Mixed into a stock class on a GPU. It follows transformers' `ExpertsInterface`.

    The weights stay the module's parameters. Transformers would copy the chosen ones at each step,
    or read the groups' sizes on the host, except in bfloat16 on Hopper and Blackwell.
    """

    layout: ExpertLayout

    def stack_of(self, name: str) -> Operand:
        return dense_stack(self.layout.upright(getattr(self, name)))

    def forward(
        self,
        hidden: torch.Tensor,
        chosen: torch.Tensor | None = None,
        shares: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`hidden` is `[tokens, hidden]`; `chosen` and `shares` are `[tokens, top_k]`."""
        if chosen is None or shares is None:
            return self._weighted_inputs(hidden)
        if hidden.shape[0] > (rows := _CPU_ROWS if hidden.is_cpu else _GPU_ROWS):
            slices = zip(*(x.split(rows) for x in (hidden, chosen, shares)), strict=True)
            return torch.cat([self._weighted_outputs(*part) for part in slices])
        return self._weighted_outputs(hidden, chosen, shares)

    def _weighted_outputs(
        self, hidden: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor
    ) -> torch.Tensor:
        out = self._grouped(hidden, chosen).unflatten(0, chosen.shape)
        return (out * shares[..., None]).sum(1).to(hidden.dtype)

    def _weighted_inputs(self, hidden: torch.Tensor) -> torch.Tensor:
        """Llama 4 gives each expert every token, times a share that is mostly zero."""
        is_routed = hidden.any(1, keepdim=True)
        rows = torch.arange(hidden.shape[0], device=hidden.device)[:, None]
        chosen = torch.where(is_routed, rows // (hidden.shape[0] // self.layout.experts), -1)
        return torch.where(is_routed, self._grouped(hidden, chosen).to(hidden.dtype), 0)

    def _grouped(self, x: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        """`[tokens * top_k, hidden]`, the output of each token's each expert."""
        routes = route(chosen, self.layout.experts)

        def project(name: str, rows: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            stack = self.stack_of(name)
            rows = rows.to(stack.data.dtype) if stack.scales is None else rows
            return grouped_linear(rows, stack, routes, bias)

        return self._mlp(project, x, chosen.flatten())

    def _mlp(
        self, project: Callable[..., torch.Tensor], x: torch.Tensor, experts: torch.Tensor
    ) -> torch.Tensor:
        """`project` takes a stack's name, rows and its bias. `experts` has each result's expert."""
        first, second = self.layout.shapes
        inner = project(first, x, self._parameters.get(f"{first}_bias"))
        if first == "up_proj":
            inner = self.act_fn(inner)
        elif hasattr(self, "_apply_gate"):
            inner = self._apply_gate(inner)
        else:
            gate, up = inner.chunk(2, -1)
            inner = self.act_fn(gate) * up
        out = project(second, inner, self._parameters.get(f"{second}_bias"))
        has_norm = getattr(self, "has_post_expert_norm", False)
        return self._apply_post_expert_norm(out, experts) if has_norm else out


class ExpertsInTurn(GroupedExperts):
    """Sorts the tokens by their experts, and runs one expert after another."""

    def runs_in_turn(self, hidden: torch.Tensor) -> bool:
        return hidden.is_cpu

    def project(self, name: str, rows: torch.Tensor, counts: dict[int, int]) -> torch.Tensor:
        """`[n, outputs]` for `rows` `[n, inputs]`, of which each expert has its count, in order."""
        raise NotImplementedError

    def _weighted_outputs(
        self, hidden: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor
    ) -> torch.Tensor:
        if not self.runs_in_turn(hidden):
            return super()._weighted_outputs(hidden, chosen, shares)
        experts, order = chosen.flatten().sort(stable=True)
        tokens, wide = order // chosen.shape[1], hidden.float()
        out = self._in_turn(wide[tokens], experts) * shares.flatten()[order, None]
        return torch.zeros_like(wide).index_add_(0, tokens, out.float()).to(hidden.dtype)

    def _weighted_inputs(self, hidden: torch.Tensor) -> torch.Tensor:
        if not self.runs_in_turn(hidden):
            return super()._weighted_inputs(hidden)
        rows, out = hidden.any(1).nonzero()[:, 0], torch.zeros_like(hidden)
        if len(rows):
            experts = rows // (len(hidden) // self.layout.experts)
            out[rows] = self._in_turn(hidden[rows].float(), experts).to(hidden.dtype)
        return out

    def _in_turn(self, x: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        """`x` is `[n, hidden]`, and `experts` `[n]` is sorted."""
        used, counts = (part.tolist() for part in experts.unique_consecutive(return_counts=True))

        def project(name: str, rows: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            out = self.project(name, rows, dict(zip(used, counts, strict=True)))
            return out if bias is None else out + bias[experts]

        return self._mlp(project, x, experts)
