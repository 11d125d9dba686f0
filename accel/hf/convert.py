"""Moves one stock model's weights to our kernels. No class of transformers is changed."""

import copy
from collections import Counter
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from accel.errors import AccelError
from accel.hf.experts import Experts
from accel.hf.modules import Embedding, HoldsMatrix, Linear, TransposedLinear, mix_in, take_over
from accel.hf.packed_modules import Packed
from accel.hf.third_party_weights import ThirdPartyWeight, holds_only, is_third_party
from accel.io.adapter_files import PEFT_WRAPPED
from accel.io.compressed_layers import IntegerLinear
from accel.probe.anatomy import Anatomy
from accel.probe.experts import ExpertLayout
from accel.probe.skeleton import is_stand_in
from accel.runtime.experts import GroupedExperts
from accel.runtime.kernel_checks import check_experts, check_weight
from quant.kernels import backends
from quant.kernels.grouped_linear import dense_stack
from quant.memory import release
from quant.weights import Weight


def convert(model: Any, anatomy: Anatomy, owns_weights: bool) -> None:
    """If the model `owns_weights`, nothing else refers to them, and each is freed at once."""
    converter = _Converter(model, anatomy, owns_weights)
    # What may be refused goes first. The head precedes a tied table, which shares its matrix.
    for name, layout in anatomy.experts.items():
        converter.experts(model.get_submodule(name), layout)
    for name in sorted(anatomy.matrices, key=lambda x: (x != anatomy.head, x != anatomy.embedding)):
        converter.matrix(name, is_vocabulary=name in (anatomy.head, anatomy.embedding))
    for name, module in model.named_modules():
        if not anatomy.is_idle(name):
            _widen(module, name, anatomy)
    for module in model.modules():
        if isinstance(module, HoldsMatrix) and (bias := module._parameters.get("bias")) is not None:
            module.matrix.bias = bias.data


def activation_like(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """An empty tensor like the activations of weights on this device."""
    return torch.empty(0, device=device, dtype=torch.float32 if device.type == "cpu" else dtype)


class _Converter:
    def __init__(self, model: Any, anatomy: Anatomy, owns_weights: bool) -> None:
        self._shapes = anatomy.matrices
        self._model, self._dtype, self._owns_weights = model, model.dtype, owns_weights
        self._users = Counter(id(x) for _, x in model.named_parameters(remove_duplicate=False))
        self._made: dict[Any, Weight] = {}
        self._counted: set[int] = set()

    def matrix(self, name: str, is_vocabulary: bool) -> None:
        module, shape = self._model.get_submodule(name), self._shapes[name]
        while inner := next((key for key in PEFT_WRAPPED if key in module._modules), None):
            name, module = f"{name}.{inner}", module._modules[inner]
        if isinstance(module, Packed):
            matrix = module.matrix
        elif isinstance(module, IntegerLinear):
            check_weight(packed := module.packed(self._dtype))
            matrix, bias = packed, module.bias
            self._model.set_submodule(name, module := nn.Linear(*shape[::-1], False, "meta"))
            module.bias = bias
        elif isinstance(module, HoldsMatrix) or (
            is_stand_in(module._parameters.get("weight")) and "forward" not in vars(module)
        ):
            return
        elif not is_third_party(module) or (is_vocabulary and _is_dense(module)):
            vars(module).pop("forward", None)
            matrix = self._taken(
                module.weight, isinstance(module, Conv1D), module._parameters.get("bias")
            )
        elif is_vocabulary and not is_stand_in(module._parameters.get("weight")):
            raise AccelError(
                "accel does not run a head or embedding that another tool has quantized"
            )
        elif isinstance(module, nn.Embedding):
            return
        else:
            device = next(iter(module.state_dict().values())).device
            # A skeleton's layers of one shape share their forward, and so what is derived from it.
            matrix = self._made.setdefault(
                module.forward, ThirdPartyWeight(module, shape, self._dtype, device)
            )
            self._model.set_submodule(name, module := nn.Linear(*shape[::-1], False, "meta"))
        kinds = ((nn.Embedding, Embedding), (Conv1D, TransposedLinear), (nn.Linear, Linear))
        take_over(module, next(ours for stock, ours in kinds if isinstance(module, stock)))
        module.hide("weight")
        module.matrix = matrix
        self._hold(module, [matrix])

    def experts(self, module: Any, layout: ExpertLayout) -> None:
        if isinstance(module, Packed):
            module.__class__ = module.unpacked_class
            self._hold(module, list(module.matrices))
            return
        tensors = module.state_dict(keep_vars=True)
        if "forward" in vars(module):
            return
        is_dense = layout.shapes.keys() <= tensors.keys() and holds_only(module, *tensors)
        if not all(x.is_cpu for x in tensors.values()):
            if is_dense:
                _group(module, layout)
            return
        if not is_dense:
            raise AccelError("on a CPU, accel does not run experts that another tool has quantized")
        matrices: list[Weight] = []
        for name in layout.shapes:
            matrices += map(Weight, layout.upright(tensors[name]))
            self._release(tensors[name], matrices[-1])
        mix_in(module, Experts)
        module.hide(*layout.shapes)
        module.layout = layout
        self._hold(module, matrices)

    def _taken(
        self, weight: torch.Tensor, is_transposed: bool, bias: torch.Tensor | None
    ) -> Weight:
        if (matrix := self._made.get(id(weight))) is None:
            matrix = self._made[id(weight)] = Weight(weight.T if is_transposed else weight)
        elif bias is not None:
            matrix = copy.copy(matrix)
        self._release(weight, matrix)
        return matrix

    def _release(self, weight: torch.Tensor, matrix: Weight) -> None:
        self._users[id(weight)] -= 1
        if self._owns_weights and matrix.tiled and not self._users[id(weight)]:
            release(weight)

    def _hold(self, module: Any, matrices: list[Weight]) -> None:
        first = matrices[0].tensors()[0]
        like = activation_like(first.device, self._dtype)
        module.hold(matrices, like, is_counted=first.data_ptr() not in self._counted)
        self._counted.add(first.data_ptr())


def _group(module: Any, layout: ExpertLayout) -> None:
    """Without Triton, transformers' own products are faster than our reference."""
    if backends.backend_on(module.down_proj.device) == backends.TRITON:
        for name in layout.shapes:
            stack = layout.upright(getattr(module, name))
            check_experts(dense_stack(stack), layout.experts, stack.dtype)
        mix_in(module, GroupedExperts)
        module.layout = layout


def _is_dense(module: Any) -> bool:
    """compressed-tensors also wraps the forward of modules that it has not quantized."""
    return holds_only(module, "weight", "bias") and not is_stand_in(module.weight)


def _widen(module: Any, name: str, anatomy: Anatomy) -> None:
    """A CPU computes in float32. Copying the small tensors also releases the mapped checkpoint."""
    for parameter in module.parameters(recurse=False):
        if parameter.is_cpu and parameter.is_floating_point() and not is_stand_in(parameter):
            parameter.data = parameter.data.to(torch.float32, copy=True)
    for key, buffer in module.named_buffers(recurse=False):
        if buffer.is_cpu and buffer.is_floating_point():
            # A table that was computed in 16 bits, such as Gemma's scale, gets its digits back.
            exact = anatomy.buffers.get(f"{name}.{key}", buffer)
            is_same = exact.shape == buffer.shape and torch.equal(exact.to(buffer.dtype), buffer)
            module._buffers[key] = (exact if is_same else buffer).to(torch.float32, copy=True)
