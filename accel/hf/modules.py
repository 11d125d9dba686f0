"""Modules that hold weights in the kernel's layout and show the standard one in a state dict.

Each takes over a stock module in place, and goes below that module's own class, whose forward may
scale an embedding or pick experts.
"""

import functools
from typing import Any, NoReturn

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from accel.errors import AccelError
from quant import kernels
from quant.weights import Weight

_Stock: Any = object


class NoWeightError(AccelError):
    pass


class WeightStandIn(torch.Tensor):
    """Has a matrix's shape, dtype and device, which models and PEFT read, but no values."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
        make: Any = torch.Tensor._make_wrapper_subclass
        stand_in: torch.Tensor = make(WeightStandIn, shape, dtype=like.dtype, device=like.device)
        return stand_in

    @classmethod
    def __torch_dispatch__(cls, *unused: Any, **more: Any) -> NoReturn:
        raise NoWeightError(
            "something computes with a loaded model's .weight, which has no values; read "
            "model.state_dict(). So it cannot merge an adapter, find Gemma 4's ids from "
            "inputs_embeds, or assist a model with another tokenizer while do_sample is on"
        )

    def __repr__(self, **unused: Any) -> str:  # type: ignore[override]
        return f"WeightStandIn({tuple(self.shape)})"


class QuickCall(_Stock):
    """Skips the machinery for hooks while there are none, which costs as much as a small kernel."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self._forward_hooks or self._forward_pre_hooks:
            return super().__call__(*arguments, **keywords)
        return self.forward(*arguments, **keywords)


class HoldsWeights(nn.Module):
    """Subclasses define the state dict's tensors for their `shapes`, by `export` and `assign`."""

    matrices: tuple[Weight, ...]
    shapes: dict[str, tuple[int, ...]]
    like: torch.Tensor

    def hold(self, matrices: list[Weight], like: torch.Tensor, is_counted: bool = True) -> None:
        """`like` has the activations' dtype and device. A tied matrix `is_counted` only once."""
        self.matrices, self.like = tuple(matrices), like
        # As bytes, they count toward the memory footprint and are safe from casts.
        tensors = (x for matrix in matrices for x in matrix.tensors())
        for index, tensor in enumerate(tensors if is_counted else ()):
            self.register_buffer(f"_tiles{index}", tensor.view(torch.uint8), persistent=False)

    def hide(self, *names: str) -> None:
        """Drops the stock tensors of these names, and notes their shapes."""
        self.shapes = {name: tuple(getattr(self, name).shape) for name in names}
        for name in names:
            self._parameters.pop(name, None)
            vars(self).pop(name, None)

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("shapes", ()):
            return WeightStandIn.of(self.shapes[name], self.like)
        return super().__getattr__(name)

    def export(self, name: str) -> torch.Tensor:
        raise NotImplementedError

    def assign(self, name: str, value: torch.Tensor) -> None:
        raise NotImplementedError

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: self.export(name) for name in self.shapes})
        super()._save_to_state_dict(destination, prefix, keep_vars)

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
        others = dict(state_dict)
        for name, shape in self.shapes.items():
            value = others.pop(prefix + name, None)
            if value is None:
                missing_keys.append(prefix + name)
            elif value.shape != shape:
                error_msgs.append(
                    f"size mismatch for {prefix}{name}: {tuple(value.shape)} is not {shape}"
                )
            else:
                self.assign(name, value.detach())
        reports = (missing_keys, unexpected_keys, error_msgs)
        super()._load_from_state_dict(others, prefix, local_metadata, strict, *reports)


class HoldsMatrix(HoldsWeights):
    """GPT-2's `Conv1D` has its weight transposed."""

    matrix: Weight
    is_transposed = False

    def export(self, name: str) -> torch.Tensor:
        return self.matrix.dense().T.contiguous() if self.is_transposed else self.matrix.dense()

    def assign(self, name: str, value: torch.Tensor) -> None:
        self.matrix.assign(value.T if self.is_transposed else value)

    def extra_repr(self) -> str:
        return f"{self.matrix.inputs}, {self.matrix.outputs}, {self.matrix.dtype}"


class Linear(QuickCall, HoldsMatrix, nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return kernels.linear(x, self.matrix)


class TransposedLinear(HoldsMatrix, Conv1D):
    is_transposed = True
    forward = Linear.forward


class Embedding(HoldsMatrix, nn.Embedding):
    """Looks rows up in a matrix, which a tied head shares."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.matrix.rows(x)


def take_over(module: Any, ours: type) -> None:
    """Puts our class between the module's stock class and the torch class that both extend."""
    module.__class__ = _below(vars(type(module)).get("stock_class", type(module)), ours)


def mix_in(module: Any, mixin: type) -> None:
    """Puts a mixin above the module's class."""
    module.__class__ = _above(mixin, module.__class__)


@functools.cache
def _below(stock: type, ours: type) -> Any:
    bases = (ours,) if issubclass(ours, stock) else (stock, ours)
    return type(stock.__name__, bases, {"stock_class": stock, "__module__": ours.__module__})


@functools.cache
def _above(mixin: type, stock: type) -> Any:
    # `save_pretrained` records the class's name as the architecture, and transformers looks up a
    # model's weight conversions and its source by the class's module.
    return type(stock.__name__, (mixin, stock), {"__module__": stock.__module__})
