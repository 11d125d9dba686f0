"""Checks an adapter as it is loaded, when an error is still a 400.

SGLang first looks at the tensors when a request needs them. It then skips those that it has no
place for, and a wrong shape ends the server.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.utils import get_layer_id
from sglang.srt.lora.utils import get_hidden_dim, get_stacked_multiply, get_target_module_name

from accel.errors import AccelError, explained
from accel.sglang.lora.configs import check_config, scaling_of

_FACTORS = ("lora_A.weight", "lora_B.weight", "lora_embedding_A", "lora_embedding_B")
# PEFT saves the frozen table beside a LoRA on it.
_FROZEN = ".base_layer.weight"


def load(original: Callable[..., None], manager: Any, reference: Any, *args: Any) -> None:
    """A hook around the reading of an adapter's tensors."""
    adapter_id, name = reference.lora_id, reference.lora_name
    fields = manager.configs[adapter_id].hf_config
    check_config(fields, name)
    try:
        with explained(f"the adapter {name} lacks a tensor that SGLang needs", KeyError):
            original(manager, reference, *args)
        manager.loras[adapter_id].scaling = scaling_of(fields)
        # The first adapters are read before there are buffers.
        if hasattr(manager, "memory_pool"):
            check_tensors(manager, adapter_id, name)
    except Exception:
        manager.loras.pop(adapter_id, None)
        raise


def read_tensor(
    original: Callable[..., None], adapter: Any, name: str, tensor: torch.Tensor, *args: Any
) -> None:
    """A hook on each tensor of an adapter's file."""
    if name.endswith(_FROZEN):
        return
    if not name.replace(".default", "").endswith(_FACTORS):
        raise AccelError(f"the adapter has {name}, and SGLang applies only LoRA's two factors")
    if not tensor.is_floating_point() or not tensor.float().isfinite().all():
        raise AccelError(f"the adapter's {name} is not all finite floats")
    tables = len(adapter.embedding_layers)
    with explained(f"the model has no layer for the adapter's {name}", IndexError):
        original(adapter, name, tensor, *args)
    if get_layer_id(name) is None and len(adapter.embedding_layers) == tables:
        raise AccelError(f"the server has no place for the adapter's {name}")


def check_tensors(manager: Any, adapter_id: str, name: str) -> None:
    adapter = manager.loras[adapter_id]
    tables = {"embed_tokens": manager.embed_tokens_module, "lm_head": manager.lm_head_module}
    groups = [(adapter.embedding_layers, [key for key, module in tables.items() if module])]
    groups += zip((layer.weights for layer in adapter.layers), manager.lora_modules, strict=True)
    if not any(tensors for tensors, _ in groups):
        raise AccelError(f"the adapter {name} has no tensors")
    for tensors, modules in groups:
        for key in tensors:
            if fault := _fault(manager, adapter.config.r, key, tensors, list(modules)):
                raise AccelError(f"the adapter {name} has {key}, {fault}")
    with explained(f"the adapter {name} does not fit SGLang's buffers", Exception):
        _rehearse(manager, adapter_id)


def _fault(
    manager: Any, rank: int, key: str, tensors: dict[str, torch.Tensor], modules: list[str]
) -> str | None:
    """`modules` names the wrapped modules of the tensor's layer."""
    owner, _, factor = key.rpartition(".lora_")
    is_first = "A" in factor
    if f"{owner}.lora_{factor.replace(*('AB' if is_first else 'BA'))}" not in tensors:
        return "without its other factor"
    if ".experts." in key or (".shared_experts." in key and tensors[key].ndim == 3):
        is_adapted = manager.lora_backend.is_moe_lora or tensors[key].ndim == 3
        on_gpu = manager.device.type != "cpu"
        return None if is_adapted and on_gpu else "and this server does not adapt experts"
    leaf = owner.rpartition(".")[2]
    if not any(module.rpartition(".")[2] == leaf for module in modules):
        return "for which the server has no place"
    model, target = manager.base_model, get_target_module_name(key, manager.target_modules)
    if (layer := get_layer_id(key)) is None:
        config = manager.base_hf_config
        sizes = (config.vocab_size, config.hidden_size)
        inputs, outputs = sizes if target == "embed_tokens" else sizes[::-1]
    else:
        inputs, outputs = get_hidden_dim(target, manager.base_hf_config, model, layer)
    shape = [rank * get_stacked_multiply(target, model), inputs] if is_first else [outputs, rank]
    found = list(tensors[key].shape)
    return None if found == shape else f"of the shape {found}, where SGLang expects {shape}"


def _rehearse(manager: Any, adapter_id: str) -> None:
    """Copy the adapter into buffers that hold no memory, as its first request will."""

    def hollow(held: Any) -> Any:
        if isinstance(held, dict):
            return {key: hollow(value) for key, value in held.items()}
        if isinstance(held, list):
            return [hollow(value) for value in held]
        return held if held is None else torch.empty_like(held, device="meta")

    pool = copy.copy(manager.memory_pool)
    vars(pool).update({k: hollow(v) for k, v in vars(pool).items() if k.endswith("_buffer")})
    pool.strict_loading, pool.pin_memory_available = True, False
    tables = (manager.embed_tokens_module, manager.lm_head_module)
    adapter = manager.loras[adapter_id]
    pool.load_lora_weight_to_buffer(adapter_id, 0, adapter, manager.lora_modules, *tables)


def check_key(manager: Any, request: Any, *args: Any, **kwargs: Any) -> None:
    """A hook on each request. A prefix's key is its `extra_key` and then its adapter's id.

    So a request for the base model could otherwise read and write an adapter's prefixes.
    """
    if isinstance(key := getattr(request, "extra_key", None), str):
        loaded = manager.lora_registry.get_all_adapters().values()
        if any(key.endswith(reference.lora_id) for reference in loaded):
            raise ValueError("extra_key must not end with the id of an adapter")
