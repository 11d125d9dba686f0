"""Turns one stock model into the host, by changing its modules in place."""

from typing import Any

import torch.nn.functional as F
from torch.utils._pytree import tree_map

from accel.hf import attention, placement
from accel.hf.batch import current_batch
from accel.hf.cache_identity import Checksum
from accel.hf.convert import convert
from accel.hf.forward import PagedForward, mark_prompt
from accel.hf.graphs.runner import Graphs
from accel.hf.model import AccelModel
from accel.hf.modules import mix_in
from accel.hf.recurrent import RecurrentLayer
from accel.hf.runtime import Runtime
from accel.probe.anatomy import Anatomy
from accel.probe.configs import fixed_rope_length, text_config
from accel.probe.skeleton import use_attention
from kvcache.quantization.codecs import exact_format


def attach(model: Any, anatomy: Anatomy, owns_weights: bool, is_stepwise: bool) -> None:
    """Gives a stock model, in place, our weights, our attention function and exact pages.

    `convert` and `RecurrentLayer` describe the flags.
    """
    weight_dtype, body = model.dtype, model.get_submodule(anatomy.body)
    convert(model.requires_grad_(False), anatomy, owns_weights)
    placement.connect(model, anatomy, weight_dtype)
    use_attention(model, attention.NAME)
    for name, empty in anatomy.recurrent.items():
        mix_in(module := model.get_submodule(name), RecurrentLayer)
        module.prepare(name, empty, is_stepwise)
    for module in body.modules() if fixed_rope_length(anatomy.config) else ():
        if hasattr(module, "rope_type"):
            _keep_rope_scaling(module)

    device = placement.device_of(model, anatomy.embedding)
    devices = [placement.device_of(model, use.module) for use in anatomy.uses if use.is_first]
    runtime = Runtime(model, anatomy, [], devices, device, weight_dtype, Checksum(model, anatomy))
    layers = zip(anatomy.spec.layers, devices, strict=True)
    runtime.specs = [layer.stored_as(exact_format(runtime.dtype_on(on))) for layer, on in layers]
    runtime.is_split = len({x.device for x in _working_tensors(body, anatomy)}) > 1
    runtime.graphs = Graphs() if any(on.type == "cuda" for on in (device, *devices)) else None
    mix_in(body, PagedForward)
    mix_in(model, AccelModel)
    model._accel = body._accel = runtime
    model.register_forward_pre_hook(mark_prompt, with_kwargs=True)
    # Trainers turn the cache off for gradient checkpointing, and save the config like that.
    text_config(model.config).use_cache = model.generation_config.use_cache = True
    model.generation_config.cache_implementation = None
    model.eval()


def _working_tensors(body: Any, anatomy: Anatomy) -> list[Any]:
    named = (*body.named_parameters(anatomy.body), *body.named_buffers(anatomy.body))
    return [x for name, x in named if not anatomy.is_idle(name)]


def _keep_rope_scaling(rotary: Any) -> None:
    """Dynamic scaling and LongRoPE go by the last position, which each chunk must be told."""

    def extend(module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if (last := current_batch().last_position) is None:
            return None
        if len(arguments) < 2:
            return arguments, keywords | {
                "position_ids": F.pad(keywords["position_ids"], (0, 1), value=last)
            }
        return (arguments[0], F.pad(arguments[1], (0, 1), value=last), *arguments[2:]), keywords

    def cut(module: Any, arguments: Any, angles: Any) -> Any:
        is_extended = current_batch().last_position is not None
        return tree_map(lambda x: x[..., :-1, :], angles) if is_extended else None

    rotary.register_forward_pre_hook(extend, with_kwargs=True)
    rotary.register_forward_hook(cut)
