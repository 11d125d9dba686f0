"""Reads a model like Llama as `Decoder`s, or says why the fused layer cannot compute it.

Its code must be that of a family which we have read, and its output must equal SGLang's own.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.rotary_embedding import RotaryEmbedding
from sglang.srt.runtime_context import get_parallel

from accel.probe.attention import padded_size
from accel.sglang.alone import run_alone
from accel.sglang.modules import body_of
from accel.sglang.packed_method import Packed
from drafters.self_drafting.target import Layers
from kvcache.kernels import Decoder, decode_layer
from kvcache.layer import LayerSpec
from kvcache.store import KVStore
from quant.kernels import RMSNorm
from quant.weights import Weight

# The gate functions that the linear kernel fuses, by their names in a transformers config.
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
# Where a module's `forward` may come from. Mistral, Phi-3 and others inherit Llama's.
_SOURCES = (
    *(f"sglang.srt.models.{name}" for name in ("llama", "qwen2", "qwen3")),
    "transformers.models.smollm3.modeling_smollm3",
)
# SmolLM2-135M differs by 6e-6, and by 6e-4 with 4-bit weights, which round their inputs.
_TOLERANCE, _TOKENS = 5e-3, 8

Angles = tuple[torch.Tensor, torch.Tensor]


class UnsupportedError(Exception):
    """Its message names what the fused layer does not compute."""


class Body:
    """`module` holds the embedding, the layers and the final norm."""

    def __init__(self, model: Any) -> None:
        owner, _ = body_of(model)
        # SGLang's transformers fallback is its own body, around transformers' one.
        self._is_native = owner is not model
        self.module = module = owner if self._is_native else getattr(model, "model", model)
        if not _is_known([module]) or not all(
            _is_known([x]) and _is_known([x.self_attn, x.mlp]) for x in module.layers
        ):
            raise UnsupportedError("this architecture")
        if get_parallel().tp_size > 1:
            raise UnsupportedError("tensor parallelism")
        attentions = [layer.self_attn for layer in module.layers]
        self._dim = attentions[0].head_dim
        if padded_size(self._dim) != self._dim:
            raise UnsupportedError(f"heads of {self._dim} channels")
        if not (activation := _ACTIVATIONS.get(module.config.hidden_act)):
            raise UnsupportedError(f"the activation {module.config.hidden_act}")
        self._rotary = attentions[0].rotary_emb if self._is_native else module.rotary_emb
        if self._is_native and not all(_is_plain(x.rotary_emb, self._dim) for x in attentions):
            raise UnsupportedError("this kind of RoPE")
        self._has_rope = [getattr(attention, "use_rope", True) for attention in attentions]
        self.decoders = [_decoder(layer, activation) for layer in module.layers]
        self.norm = _norm(module.norm)
        self._compare(model)

    def layers(self) -> Layers:
        angles = functools.partial(self.angles, self.norm.weight)
        return Layers(self.decoders, self.norm, self._dim, angles)

    def angles(self, x: torch.Tensor, positions: torch.Tensor) -> list[Angles]:
        """Each layer's cos and sin `[tokens, dim]`, for `x` `[tokens, hidden]` at `[tokens]`."""
        if self._is_native:
            cos, sin = self._rotary.cos_sin_cache.index_select(0, positions).chunk(2, 1)
            turning = torch.cat((cos, cos), 1), torch.cat((sin, sin), 1)
            return [turning] * len(self.decoders)
        cos, sin = (part[0].contiguous() for part in self._rotary(x, positions[None]))
        still = torch.ones_like(cos), torch.zeros_like(sin)
        return [(cos, sin) if has_rope else still for has_rope in self._has_rope]

    @torch.no_grad()
    def _compare(self, model: Any) -> None:
        """Catches what a subclass, a config or a plugin changes. Half the positions are late."""
        config, early = self.module.config, torch.arange(_TOKENS // 2)
        positions = torch.cat((early, early + config.max_position_embeddings - len(early)))
        ids = torch.arange(1, _TOKENS + 1) * (config.vocab_size // (_TOKENS + 2))
        expected = run_alone(model, _Dense(), ids, positions)
        x = self.module.embed_tokens(ids)
        specs = [LayerSpec(d.key.outputs // self._dim, self._dim) for d in self.decoders]
        (store := KVStore(specs, x.device)).begin([_TOKENS], "decode")
        for index, angles in enumerate(self.angles(x, positions)):
            x = decode_layer(self.decoders[index], *store.operands(index), x, *angles)
        errors = (self.norm.reference(x) - expected).norm(dim=1) / expected.norm(dim=1)
        # A deep model can amplify one token's rounding a hundredfold, so each half has a median.
        if not (errors.view(2, -1).quantile(0.5, 1) <= _TOLERANCE).all():
            raise UnsupportedError("a model whose output differs from the fused layers'")


class _Dense(AttentionBackend):
    """Windows and caps are the pool's to apply, in either path."""

    def forward(self, *given: Any, **options: Any) -> torch.Tensor:
        """Takes one sequence's queries, keys and values `[tokens, their heads * dim]`."""
        rows, layer = given[:3], given[3]
        q, k, v = (x.reshape(len(x), -1, layer.head_dim).transpose(0, 1) for x in rows)
        out = F.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=layer.scaling, enable_gqa=True
        )
        return out.transpose(0, 1).flatten(1)


def _is_known(modules: Sequence[Any]) -> bool:
    return all(type(module).forward.__module__ in _SOURCES for module in modules)


def _is_plain(rotary: Any, dim: int) -> bool:
    uses_table = getattr(type(rotary), "forward_native", None) is RotaryEmbedding.forward_native
    return bool(uses_table and rotary.is_neox_style and rotary.rotary_dim == dim)


def _decoder(layer: Any, activation: str) -> Decoder:
    attention, mlp = layer.self_attn, layer.mlp
    query_norm, key_norm = (
        _norm(getattr(attention, name)) if hasattr(attention, name) else None
        for name in ("q_norm", "k_norm")
    )
    query, key, value, output = _matrices(attention, ("qkv", "q", "k", "v", "o"))
    gate, up, down = _matrices(mlp, ("gate_up", "gate", "up", "down"))
    norms = (_norm(layer.input_layernorm), query_norm, key_norm)
    matrices = (query, key, value, output, gate, up, down)
    scale = getattr(attention, "attn", attention).scaling
    return Decoder(*norms, _norm(layer.post_attention_layernorm), *matrices, activation, scale)


def _matrices(module: Any, names: Sequence[str]) -> list[Weight]:
    """SGLang's own models join some projections, and transformers' do not."""
    found = (getattr(module, f"{name}_proj", None) for name in names)
    methods = [getattr(linear, "quant_method", None) for linear in found if linear is not None]
    packed = [method for method in methods if isinstance(method, Packed)]
    if len(packed) < len(methods):
        raise UnsupportedError("quantized weights")
    return [part for method in packed for part in method.parts]


def _norm(module: Any) -> RMSNorm:
    return RMSNorm(module.weight, module.variance_epsilon)
