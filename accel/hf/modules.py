"""Modules that hold weights in the kernel's layout and show the standard one in a state dict.

None has a `.weight`, because other code would multiply those tiles as if they were a matrix.
"""

from typing import Any

import torch
from torch import nn

from accel.errors import AccelError
from quant import kernels
from quant.weights import Weight


class NoWeightError(AccelError, AttributeError):
    pass


class HoldsWeights(nn.Module):
    """Subclasses define their state dict's tensors by `shapes`, `export` and `assign`."""

    def __init__(self, *matrices: Weight) -> None:
        super().__init__()
        self.matrices = matrices
        # As bytes, they count toward the memory footprint and are safe from casts.
        for index, tensor in enumerate(x for matrix in matrices for x in matrix.tensors()):
            self.register_buffer(f"_tiles{index}", tensor.view(torch.uint8), persistent=False)

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise NoWeightError(
                "accel's layers have no .weight, so read model.state_dict(); for that reason the "
                "model cannot assist one with another tokenizer while do_sample is on"
            )
        return super().__getattr__(name)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        raise NotImplementedError

    def export(self, name: str) -> torch.Tensor:
        raise NotImplementedError

    def assign(self, name: str, value: torch.Tensor) -> None:
        raise NotImplementedError

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: self.export(name) for name in self.shapes()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        shapes = self.shapes()
        for name, shape in shapes.items():
            value = state_dict.get(prefix + name)
            if value is None:
                missing_keys.append(prefix + name)
            elif value.shape != shape:
                error_msgs.append(
                    f"size mismatch for {prefix}{name}: {tuple(value.shape)} is not {shape}"
                )
            else:
                self.assign(name, value.detach())
        unexpected_keys += [
            key for key in state_dict if key.startswith(prefix) and key[len(prefix) :] not in shapes
        ]


class Linear(HoldsWeights):
    """Stands in for `nn.Linear`, or for GPT-2's `Conv1D`, whose weight is `transposed`."""

    def __init__(self, matrix: Weight, transposed: bool = False) -> None:
        super().__init__(matrix)
        self.matrix, self.transposed = matrix, transposed
        self.in_features, self.out_features = matrix.inputs, matrix.outputs

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return kernels.linear(x, self.matrix)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        shape = (self.out_features, self.in_features)
        bias = {} if self.matrix.bias is None else {"bias": shape[:1]}
        return {"weight": shape[::-1] if self.transposed else shape, **bias}

    def export(self, name: str) -> torch.Tensor:
        if name == "bias" and self.matrix.bias is not None:
            return self.matrix.bias
        return self.matrix.dense().T.contiguous() if self.transposed else self.matrix.dense()

    def assign(self, name: str, value: torch.Tensor) -> None:
        if name == "bias" and self.matrix.bias is not None:
            self.matrix.bias.copy_(value)
        else:
            self.matrix.assign(value.T if self.transposed else value)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.matrix.dtype}"


class Embedding(Linear):
    """Looks rows up in a matrix, which a tied head shares."""

    def __init__(self, matrix: Weight, scale: float | None) -> None:
        super().__init__(matrix)
        self.scale = scale
        self.num_embeddings, self.embedding_dim = matrix.outputs, matrix.inputs

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = self.matrix.rows(x)
        return rows if self.scale is None else rows * self.scale


class Experts(HoldsWeights):
    """The gated MLPs of a mixture of experts.

    Args:
        gate_up: `[experts, 2 * width, hidden]`.
        down: `[experts, hidden, width]`.
    """

    def __init__(self, gate_up: torch.Tensor, down: torch.Tensor, activation: str) -> None:
        halves = [Weight(half) for expert in gate_up for half in expert.chunk(2)]
        downs = [Weight(expert) for expert in down]
        super().__init__(*halves, *downs)
        self.activation = activation
        self._matrices = {"gate_up_proj": halves, "down_proj": downs}
        self._shapes = {"gate_up_proj": tuple(gate_up.shape), "down_proj": tuple(down.shape)}

    def forward(
        self, hidden: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor
    ) -> torch.Tensor:
        """`hidden` is `[tokens, hidden]`; `chosen` and `shares` are `[tokens, top_k]`."""
        halves, downs = self._matrices.values()
        out = torch.zeros_like(hidden)
        for expert in chosen.unique().tolist():
            tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
            gate, up = halves[2 * expert : 2 * expert + 2]
            inner = kernels.gated_linear(hidden[tokens], gate, up, self.activation)
            weighted = kernels.linear(inner, downs[expert]) * shares[tokens, ranks, None]
            out.index_add_(0, tokens, weighted)
        return out

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self._shapes

    def export(self, name: str) -> torch.Tensor:
        stacked = torch.cat([matrix.dense() for matrix in self._matrices[name]])
        return stacked.view(self._shapes[name])

    def assign(self, name: str, value: torch.Tensor) -> None:
        matrices = self._matrices[name]
        for matrix, part in zip(matrices, value.flatten(0, 1).chunk(len(matrices)), strict=True):
            matrix.assign(part)
