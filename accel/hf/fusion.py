"""Finds the modules that equal one of our fused forms, by running both on the skeleton.

Names only suggest a candidate. Its inputs are large and its positions late, so that a clamp or a
scale that ordinary text seldom meets shows too.
"""

import inspect
import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from accel.errors import AccelError
from accel.hf.layers import FusedAttention, FusedLayer, FusedMLP, FusedNorm, Projections
from accel.hf.modules import Linear, mix_in
from accel.hf.runtime import runtime_of
from accel.probe.anatomy import probe_ids
from accel.probe.attention import Use
from accel.probe.trace import first_input
from kvcache.kernels import Decoder, run_layer
from kvcache.store import KVStore
from quant import kernels
from quant.kernels import RMSNorm
from quant.kernels.linear import GATES
from quant.weights import Weight

_TOLERANCE, _GAIN, _TOKENS = 1e-4, 30.0, 4
# What a module that is not of the kind in question raises when it is tried.
_MISMATCHES = (AttributeError, KeyError, TypeError, ValueError, RuntimeError, IndexError)
# A module's input `[tokens, hidden]`, RoPE's cos and sin `[tokens, dim]`, and its output.
_Example = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


@dataclass
class Fusions:
    """By the module's name: a norm's offset, an MLP's activation, and the others' attention."""

    norms: dict[str, float] = field(default_factory=dict)
    mlps: dict[str, str] = field(default_factory=dict)
    attentions: dict[str, Use] = field(default_factory=dict)
    layers: dict[str, Use] = field(default_factory=dict)


def find_fusions(skeleton: Any) -> Fusions:
    """`skeleton` runs on our attention and cache already. Its weights are changed."""
    runtime, found = runtime_of(skeleton), Fusions()
    for name, module in skeleton.named_modules():
        if not runtime.anatomy.is_idle(name):
            with suppress(*_MISMATCHES):
                found.norms[name] = _offset_of(module)
            with suppress(*_MISMATCHES):
                found.mlps[name] = _activation_of(module)
    uses = [use for use in runtime.anatomy.uses if _is_plain(skeleton, use)]
    examples = _examples(skeleton, uses) if uses else {}

    def new_store(use: Use) -> KVStore:
        (store := KVStore([runtime.specs[use.layer]], runtime.device)).begin([_TOKENS], "decode")
        return store

    for use in uses:
        with suppress(*_MISMATCHES):
            (x, cos, sin, expected), parts = (
                examples[use.module],
                _projections_of(skeleton, use, found),
            )
            (queries, keys, values), rope = parts.heads(x, cos, sin)
            out = new_store(use).attend(0, queries, keys, values, use.scale, rope=rope).flatten(1)
            found.attentions[use.module] = _match(
                {use: kernels.linear(out, parts.output)}, expected
            )

            (x, *_, expected), decoder = examples[_layer_of(use)], _decoder_of(skeleton, use, found)
            out = run_layer(
                decoder, *new_store(use).operands(0), "decode", x, *parts.angles(cos, sin)
            )
            found.layers[_layer_of(use)] = _match({use: out}, expected)
    return found


def fuse(model: Any, fusions: Fusions) -> None:
    """Skips a module whose parts are not the stock ones, as under an adapter or a hook."""
    if (unfused := os.environ.get("ACCEL_UNFUSED", "")) not in ("", "layer", "attention"):
        raise AccelError(f"ACCEL_UNFUSED must be layer or attention, not {unfused!r}")

    def install(name: str, kind: Any, **attributes: Any) -> None:
        if _is_hooked(module := model.get_submodule(name)):
            raise KeyError(name)
        mix_in(module, kind)
        vars(module).update(attributes)
        if kind is not FusedNorm:
            module.watch_parts()

    for name in fusions.norms:
        with suppress(KeyError):
            install(name, FusedNorm, norm=_norm_of(model.get_submodule(name), fusions.norms[name]))
    for name, activation in fusions.mlps.items():
        with suppress(KeyError):
            matrices = _mlp_of(model.get_submodule(name))
            install(name, FusedMLP, projections=matrices, activation_name=activation)
    for name, use in fusions.attentions.items() if unfused != "attention" else ():
        with suppress(KeyError):
            install(name, FusedAttention, projections=_projections_of(model, use, fusions))
            if _layer_of(use) in fusions.layers and not unfused:
                install(_layer_of(use), FusedLayer, decoder=_decoder_of(model, use, fusions))


def _is_hooked(module: Any) -> bool:
    """Whether the user has given it a forward of their own, or one of its parts a hook."""
    parts = (part for child in module.children() for part in child.modules())
    hooks = (
        hook for m in parts for hook in (*m._forward_hooks.values(), *m._forward_pre_hooks.values())
    )
    is_foreign = (
        not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks
    )
    return any(is_foreign) or any("forward" in vars(part) for part in module.modules())


def _layer_of(use: Use) -> str:
    return use.module.removesuffix(".self_attn")


def _is_plain(skeleton: Any, use: Use) -> bool:
    anatomy = runtime_of(skeleton).anatomy
    spec, calls = anatomy.spec.layers[use.layer], [x.module for x in anatomy.uses].count(use.module)
    is_special = spec.sharers or spec.has_sinks or use.expansion or calls > 1
    return anatomy.follows_positions and not is_special and _layer_of(use) != use.module


def _norm_of(module: Any, offset: float) -> RMSNorm:
    eps = vars(module).get("variance_epsilon") or vars(module)["eps"]
    return RMSNorm(module._parameters["weight"], eps, offset)


def _matrices_of(module: Any, names: Iterable[str]) -> list[Weight]:
    """Only a plain linear layer has a product that a fused kernel may take over."""
    parts = {k: m.matrix for k, m in module._modules.items() if type(m).forward is Linear.forward}
    return [parts[f"{name}_proj"] for name in names]


def _mlp_of(module: Any) -> list[Weight]:
    return _matrices_of(module, ("gate", "up", "down"))


def _projections_of(model: Any, use: Use, fusions: Fusions) -> Projections:
    module, has_rope = (
        model.get_submodule(use.module),
        bool(runtime_of(model).anatomy.ropes[use.layer]),
    )
    query_norm, key_norm = (
        _norm_of(part, fusions.norms[f"{use.module}.{name}"])
        if (part := module._modules.get(name))
        else None
        for name in ("q_norm", "k_norm")
    )
    query, key, value, output = _matrices_of(module, "qkvo")
    return Projections(query, key, value, output, query_norm, key_norm, has_rope)


def _decoder_of(model: Any, use: Use, fusions: Fusions) -> Decoder:
    name, attention = _layer_of(use), _projections_of(model, use, fusions)
    parts = model.get_submodule(name)._modules
    first, second = (
        _norm_of(parts[key], fusions.norms[f"{name}.{key}"])
        for key in ("input_layernorm", "post_attention_layernorm")
    )
    gate, up, down = _mlp_of(parts["mlp"])
    norms = (first, attention.query_norm, attention.key_norm, second)
    return Decoder(*norms, *attention[:4], gate, up, down, fusions.mlps[f"{name}.mlp"], use.scale)


def _offset_of(module: Any) -> float:
    if module._modules or module._parameters.keys() != {"weight"} or module.weight.ndim != 1:
        raise TypeError
    x = _inputs(module, len(module.weight), 1e-3)
    return float(_match({n: _norm_of(module, n).reference(x) for n in (0, 1)}, module(x)))


def _activation_of(module: Any) -> str:
    gate, up, down = _mlp_of(module)
    x = _inputs(module, gate.inputs, 0.3)
    outs = {name: kernels.linear(kernels.gated_linear(x, gate, up, name), down) for name in GATES}
    return str(_match(outs, module(x)))


def _inputs(module: Any, channels: int, smallest: float) -> torch.Tensor:
    """Three tokens of different sizes, for a module that takes nothing else."""
    if len(inspect.signature(module.forward).parameters) != 1:
        raise TypeError
    x = torch.randn(1, 3, channels, generator=torch.Generator().manual_seed(0))
    return x * torch.tensor([[smallest], [1], [_GAIN]])


def _examples(skeleton: Any, uses: Iterable[Use]) -> dict[str, _Example]:
    """What these attention modules and their layers get and give, in one stock forward."""
    examples: dict[str, _Example] = {}
    anatomy = runtime_of(skeleton).anatomy

    def record(name: str, module: Any, arguments: Any, keywords: Any, output: Any) -> None:
        with suppress(*_MISMATCHES):
            cos, sin = (x[0].contiguous() for x in keywords["position_embeddings"])
            # An attention module also returns its weights, and a layer nothing more.
            output, _ = (output, None) if name not in attentions else output
            examples[name] = first_input(arguments, keywords)[0], cos, sin, output[0].clone()

    attentions = {use.module for use in uses}
    with ExitStack() as hooks:
        for name in {*attentions, *map(_layer_of, uses)}:
            module = skeleton.get_submodule(name)
            hooks.enter_context(
                module.register_forward_hook(partial(record, name), with_kwargs=True)
            )
            if norm := module._modules.get("input_layernorm"):
                for weight in norm.parameters():
                    weight.data[::16] *= _GAIN / 4
        last = max(anatomy.spec.context, _TOKENS)
        positions = torch.arange(last - _TOKENS, last)[None]
        skeleton(probe_ids(anatomy.config, _TOKENS)[None], position_ids=positions)
    return examples


def _match(candidates: dict[Any, torch.Tensor], expected: torch.Tensor) -> Any:
    """The key of the candidate that equals what is expected."""
    for key, actual in candidates.items():
        errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
        if actual.shape == expected.shape and (errors < _TOLERANCE).all():
            return key
    raise ValueError
