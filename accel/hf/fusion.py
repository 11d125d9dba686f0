"""Finds the modules that equal one of our fused forms, by running both on the skeleton.

Names only suggest a candidate. Its inputs are large and its positions late, so that a clamp or a
scale that ordinary text seldom meets shows too.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from accel.hf.layers import FusedLayer, FusedMLP, FusedNorm
from accel.hf.modules import Linear, mix_in
from accel.hf.runtime import runtime_of
from accel.probe.anatomy import Anatomy, probe_ids
from accel.probe.attention import Use
from kvcache.kernels import Decoder, run_layer
from kvcache.store import KVStore
from quant import kernels
from quant.kernels import RMSNorm
from quant.kernels.linear import GATES

_TOLERANCE, _GAIN, _TOKENS = 1e-4, 30.0, 4
_MLP = ("gate_proj", "up_proj", "down_proj")
_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
# What a module that is not of the kind in question raises when it is tried.
_MISMATCHES = (AttributeError, KeyError, TypeError, ValueError, RuntimeError, IndexError)


@dataclass
class Fusions:
    """By the module's name: a norm's offset, an MLP's activation, and a layer's attention."""

    norms: dict[str, float] = field(default_factory=dict)
    mlps: dict[str, str] = field(default_factory=dict)
    layers: dict[str, Use] = field(default_factory=dict)


def find_fusions(skeleton: Any) -> Fusions:
    """`skeleton` runs on our attention and cache already. Its weights are changed."""
    anatomy, found = runtime_of(skeleton).anatomy, Fusions()
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    for name, module in skeleton.named_modules():
        if not anatomy.is_idle(name):
            with suppress(*_MISMATCHES):
                found.norms[name] = _offset_of(module, random)
            with suppress(*_MISMATCHES):
                found.mlps[name] = _activation_of(module, random)
    for name, use, given, expected in _candidate_layers(skeleton, anatomy, found):
        with suppress(*_MISMATCHES):
            decoder = _decoder_of(skeleton, name, use, found)
            cos, sin = (x[0].contiguous() for x in given[1]["position_embeddings"])
            if not anatomy.ropes[use.layer]:
                cos, sin = torch.ones_like(cos), torch.zeros_like(sin)
            (store := KVStore([runtime_of(skeleton).specs[use.layer]], cos.device)).begin(
                [_TOKENS], "decode"
            )
            if _is_close(
                run_layer(decoder, *store.operands(0), "decode", given[0][0], cos, sin), expected
            ):
                found.layers[name] = use
    return found


def fuse(model: Any, fusions: Fusions) -> None:
    """Skips a module whose parts are not the stock ones, as under an adapter."""
    for name in fusions.norms:
        if "weight" in (module := model.get_submodule(name))._parameters:
            mix_in(module, FusedNorm)
            module.norm = _norm_of(module, fusions.norms[name])
    for name, activation in fusions.mlps.items():
        if all(isinstance(model.get_submodule(f"{name}.{part}"), Linear) for part in _MLP):
            mix_in(module := model.get_submodule(name), FusedMLP)
            module.activation_name = activation
            module.watch_parts()
    for name, use in fusions.layers.items():
        with suppress(AttributeError):
            decoder = _decoder_of(model, name, use, fusions)
            mix_in(module := model.get_submodule(name), FusedLayer)
            module.decoder, module.has_rope = (
                decoder,
                bool(runtime_of(model).anatomy.ropes[use.layer]),
            )
            module.watch_parts()


def _norm_of(module: Any, offset: float) -> RMSNorm:
    eps = vars(module).get("variance_epsilon") or vars(module)["eps"]
    return RMSNorm(module._parameters["weight"], eps, offset)


def _offset_of(module: Any, random: Callable[..., torch.Tensor]) -> float:
    if module._modules or module._parameters.keys() != {"weight"} or module.weight.ndim != 1:
        raise TypeError
    if type(module).forward.__code__.co_argcount != 2:
        raise TypeError
    x = random(1, 3, len(module.weight)) * torch.tensor([[1e-3], [1], [_GAIN]])
    return _match({n: _norm_of(module, n).reference(x) for n in (0.0, 1.0)}, module(x))


def _activation_of(module: Any, random: Callable[..., torch.Tensor]) -> str:
    gate, up, down = (_matrix_of(module._modules[name]) for name in _MLP)
    if type(module).forward.__code__.co_argcount != 2:
        raise TypeError
    x = random(1, 3, gate.inputs) * torch.tensor([[0.3], [1], [_GAIN]])
    outs = {name: kernels.linear(kernels.gated_linear(x, gate, up, name), down) for name in GATES}
    return _match(outs, module(x))


def _matrix_of(module: Any) -> Any:
    """Only a plain linear layer has a product that a fused kernel may take over."""
    if type(module).forward is not Linear.forward:
        raise AttributeError
    return module.matrix


def _decoder_of(model: Any, name: str, use: Use, fusions: Fusions) -> Decoder:
    def norm(part: str) -> RMSNorm:
        module = model.get_submodule(part)
        if "weight" not in module._parameters:
            raise AttributeError
        return _norm_of(module, fusions.norms[part])

    attention, mlp = model.get_submodule(use.module), model.get_submodule(f"{name}.mlp")
    heads = [
        norm(f"{use.module}.{x}") if x in attention._modules else None for x in ("q_norm", "k_norm")
    ]
    return Decoder(
        norm(f"{name}.input_layernorm"),
        heads[0],
        heads[1],
        norm(f"{name}.post_attention_layernorm"),
        *(_matrix_of(attention._modules[part]) for part in _ATTENTION),
        *(_matrix_of(mlp._modules[part]) for part in _MLP),
        activation=fusions.mlps[f"{name}.mlp"],
        scale=use.scale,
    )


def _candidate_layers(
    skeleton: Any, anatomy: Anatomy, found: Fusions
) -> Iterator[tuple[str, Use, tuple[Any, Any], torch.Tensor]]:
    """Each layer with its inputs and its stock output."""
    names = {use.module.rpartition(".")[0]: use for use in anatomy.uses}
    specs = anatomy.spec.layers
    names = {
        name: use
        for name, use in names.items()
        if f"{name}.input_layernorm" in found.norms
        and not (specs[use.layer].sharers or specs[use.layer].has_sinks or use.expansion)
    }
    if (
        not names
        or not anatomy.follows_positions
        or len({x.module for x in anatomy.uses}) < len(anatomy.uses)
    ):
        return
    recorded = {}

    def record(name: str, module: Any, arguments: Any, keywords: Any, output: Any) -> None:
        recorded[name] = (arguments, keywords), output

    with ExitStack() as hooks:
        for name in names:
            skeleton.get_submodule(f"{name}.input_layernorm").weight.data[::16] *= _GAIN / 4
            layer = skeleton.get_submodule(name)
            hooks.enter_context(
                layer.register_forward_hook(partial(record, name), with_kwargs=True)
            )
        last = anatomy.spec.context
        positions = torch.arange(max(0, last - _TOKENS), max(last, _TOKENS))[None]
        skeleton(probe_ids(anatomy.config, _TOKENS)[None], position_ids=positions)
    yield from ((name, names[name], *result) for name, result in recorded.items())


def _match(candidates: dict[Any, torch.Tensor], expected: Any) -> Any:
    """The key of the candidate that equals what is expected."""
    for key, actual in candidates.items():
        if _is_close(actual, expected):
            return key
    raise ValueError


def _is_close(actual: torch.Tensor, expected: Any) -> bool:
    if not isinstance(expected, torch.Tensor) or actual.shape != expected.shape:
        return False
    return bool(((actual - expected).norm(dim=-1) <= _TOLERANCE * expected.norm(dim=-1)).all())
