"""Runs each Llama, Mistral or Qwen layer in one native call, as the transformers host does."""

import logging
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.rotary_embedding import RotaryEmbedding
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.runtime_context import get_parallel

from accel.sglang.backend import Backend
from accel.sglang.packed_layers import Packed
from accel.sglang.support import ACTIVATIONS
from kvcache.kernels import Decoder, decode_layer, run_layer
from quant.kernels import RMSNorm

logger = logging.getLogger(__name__)

_BODIES = ("LlamaModel", "Qwen2Model", "Qwen3Model")


def fuse(model: Any) -> None:
    if reason := _unsupported_feature(getattr(model, "model", None)):
        logger.warning("accel: layers run operator by operator, which is slower, for %s", reason)
    else:
        model.model.forward = _Forward(model.model)


def _unsupported_feature(body: Any) -> str | None:
    if type(body).__name__ not in _BODIES:
        return "this architecture"
    if get_parallel().tp_size > 1:
        return "tensor parallelism"
    rotary = body.layers[0].self_attn.rotary_emb
    uses_table = getattr(type(rotary), "forward_native", None) is RotaryEmbedding.forward_native
    if not uses_table or not rotary.is_neox_style:
        return "this kind of RoPE"
    methods = [m.quant_method for m in body.modules() if hasattr(m, "output_size")]
    return None if all(isinstance(method, Packed) for method in methods) else "quantized weights"


class _Forward:
    def __init__(self, body: Any) -> None:
        self._body, self._stock = body, body.forward
        self._decoders = [
            _decoder(layer, ACTIVATIONS[body.config.hidden_act]) for layer in body.layers
        ]
        self._rotary, self._norm = body.layers[0].self_attn.rotary_emb, _norm(body.norm)

    def __call__(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        forward_batch: Any,
        input_embeds: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """Final and any aux hidden states `[tokens, hidden]`. Ids and positions are `[tokens]`."""
        backend = get_attn_backend()
        # The fused layer knows no adapters.
        has_adapters = any(forward_batch.lora_ids or ())
        if not isinstance(backend, Backend) or backend.is_scanning or has_adapters:
            return self._stock(input_ids, positions, forward_batch, input_embeds, **kwargs)
        x = self._body.embed_tokens(input_ids) if input_embeds is None else input_embeds.float()
        cos, sin = (h.repeat(1, 2) for h in self._rotary.cos_sin_cache[positions].chunk(2, -1))
        aux_hidden, buffer, batch = [], backend.score_buffer, backend.batch
        layers = zip(self._decoders, backend.pool.layers, strict=True)
        for index, (decoder, layer) in enumerate(layers):
            if index in self._body.layers_to_capture:
                aux_hidden.append(x)
            if backend.mode == "decode":
                inputs = buffer.inputs_for(index, decoder) if buffer else None
                x = decode_layer(decoder, layer, batch, x, cos, sin, inputs)
            else:
                record = partial(buffer.add, index) if buffer else None
                x = run_layer(decoder, layer, batch, "prefill", x, cos, sin, record)
        return (self._norm.reference(x), aux_hidden) if aux_hidden else self._norm.reference(x)


def _decoder(layer: Any, activation: str) -> Decoder:
    attention, mlp = layer.self_attn, layer.mlp
    has_head_norms = hasattr(attention, "q_norm")
    query, key, value = attention.qkv_proj.quant_method.parts
    gate, up = mlp.gate_up_proj.quant_method.parts
    return Decoder(
        attention_norm=_norm(layer.input_layernorm),
        query_norm=_norm(attention.q_norm) if has_head_norms else None,
        key_norm=_norm(attention.k_norm) if has_head_norms else None,
        mlp_norm=_norm(layer.post_attention_layernorm),
        query=query,
        key=key,
        value=value,
        output=attention.o_proj.quant_method.parts[0],
        gate=gate,
        up=up,
        down=mlp.down_proj.quant_method.parts[0],
        activation=activation,
        scale=attention.attn.scaling,
    )


def _norm(module: Any) -> RMSNorm:
    return RMSNorm(module.weight, module.variance_epsilon)
