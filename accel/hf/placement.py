"""Spreads a model over several devices. Each part computes where its weights are."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from accel.errors import AccelError
from accel.hf.convert import activation_like
from accel.hf.device_map import planned
from accel.hf.modules import HoldsWeights
from accel.hf.packed_modules import Packed
from accel.probe.anatomy import Anatomy, holds


def place(model: Any, anatomy: Anatomy, devices: Mapping[str, torch.device] | str) -> None:
    """Moves a stock model from the CPU. A vision tower stays there, since it never runs."""
    if isinstance(devices, str):
        devices = planned(model, anatomy, devices)
    modules = dict(model.named_modules())
    if unknown := devices.keys() - modules.keys() - dict(model.named_parameters()).keys():
        raise AccelError(f"device_map names {min(unknown)!r}, which this model does not have")
    for name, module in modules.items():
        keys = [*module._parameters, *module._buffers, *[""] * isinstance(module, Packed)]
        if anatomy.is_idle(name) or not keys:
            continue
        owners = [part for part in devices if holds(part, f"{name}.{keys[0]}")]
        if not owners and (module._parameters or isinstance(module, Packed)):
            raise AccelError(f"device_map gives {name} no device")
        device = devices[max(owners, key=len) if owners else next(iter(devices))]
        # A quantizer's tensors that are in place already must not be touched.
        if {x.device for x in _tensors_of(module)} != {torch.empty(0, device=device).device}:
            module._apply(partial(torch.Tensor.to, device=device), recurse=False)


def as_loaded(model: Any) -> dict[str, torch.device]:
    """Where transformers has put each module. It does not see packed ones, which follow suit."""
    devices, last = {}, model.device
    for name, module in model.named_modules():
        if held := [*module.parameters(False), *module.buffers(False)]:
            last = held[0].device
        devices[name] = last
    return devices


def remove_hooks(model: Any) -> None:
    """Takes accelerate's hooks off a model that was loaded with a `device_map`."""
    if any(parameter.is_meta for parameter in model.parameters()):
        raise AccelError("the model has offloaded layers; give accel.load its name and device_map")
    if any(hasattr(module, "_hf_hook") for module in model.modules()):
        from accelerate.hooks import remove_hook_from_module

        remove_hook_from_module(model, recurse=True)
        for module in model.modules():
            # Accelerate leaves the stock forward behind, as an attribute that would hide ours.
            if getattr(vars(module).get("forward"), "__self__", None) is module:
                del vars(module)["forward"]


def connect(model: Any, anatomy: Anatomy, dtype: torch.dtype) -> None:
    """Makes each part on a single device move its inputs there. `dtype` is the weights'."""
    parts = list(_parts(model, "", anatomy))
    if len({device for _, device in parts}) > 1:
        for module, device in parts:
            hook = partial(_move_inputs, activation_like(device, dtype))
            module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)
        model.register_forward_hook(_return_logits)


def device_of(model: Any, name: str) -> torch.device:
    """Where a converted module is, or else the nearest one around it that holds a tensor."""
    for module in model.get_submodule(name).modules():
        for tensor in _tensors_of(module):
            return tensor.device
    return device_of(model, name.rpartition(".")[0])


def _tensors_of(module: Any) -> list[torch.Tensor]:
    like = [module.like] if isinstance(module, HoldsWeights) else []
    return [*like, *module.parameters(False), *module.buffers(False)]


def _parts(module: Any, name: str, anatomy: Anatomy) -> Iterator[tuple[Any, torch.device]]:
    """The largest modules that can be called and that lie on one device."""
    inside = (m for key, m in module.named_modules(prefix=name) if not anatomy.is_idle(key))
    devices = {x.device for m in inside for x in _tensors_of(m)}
    if len(devices) == 1 and not isinstance(module, nn.ModuleList | nn.ModuleDict):
        yield module, devices.pop()
    elif devices:
        if anatomy.blocks and name.rpartition(".")[0] == anatomy.blocks:
            raise AccelError(f"device_map splits the layer {name}; give each layer one device")
        for key, child in module.named_children():
            yield from _parts(child, f"{name}.{key}" if name else key, anatomy)


def _move_inputs(like: torch.Tensor, module: Any, *inputs: Any) -> Any:
    def moved(x: torch.Tensor) -> torch.Tensor:
        return x.to(like) if x.is_floating_point() else x.to(like.device)

    return tree_map_only(torch.Tensor, moved, inputs)


def _return_logits(model: Any, inputs: Any, output: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda x: x.to(model.device), output)
