"""Attention on the KV store, and a decoder layer that runs as one or a few fused kernels."""

from functools import partial
from typing import Any

import torch
from torch import nn

from accel.hf.runtime import ForwardBatch
from kvcache.kernels import Decoder, decode_layer
from quant import kernels
from quant.kernels import RMSNorm

# A long prompt goes through the MLP in slices, whose inner activations are its largest tensors.
MLP_ROWS = 1024


def fused_norm(module: Any) -> RMSNorm:
    if hasattr(module, "variance_epsilon"):
        return RMSNorm(module.weight, module.variance_epsilon)
    return RMSNorm(module.weight, module.eps, offset=1.0)


class Attention(nn.Module):
    """Takes over a stock attention module's children, under the same names."""

    def __init__(self, stock: Any, index: int, scale: float) -> None:
        super().__init__()
        for name, child in stock.named_children():
            self.add_module(name, child)
        self.layer_idx, self.head_dim, self.scaling = index, stock.head_dim, scale


class RotaryAttention(Attention):
    """Llama's attention, with Qwen2's biases and the head norms of Qwen3 and Gemma 3."""

    def head_norms(self) -> tuple[RMSNorm | None, RMSNorm | None]:
        parts = self._modules
        if "q_norm" not in parts:
            return None, None
        return fused_norm(parts["q_norm"]), fused_norm(parts["k_norm"])

    def forward(
        self,
        hidden: torch.Tensor,
        norm: RMSNorm,
        angles: tuple[torch.Tensor, torch.Tensor],
        batch: ForwardBatch,
        residual: torch.Tensor | None,
    ) -> torch.Tensor:
        """`residual + attention(norm(hidden))`, all `[batch, columns, hidden]`."""
        parts: Any = self._modules
        matrices = (parts["q_proj"].matrix, parts["k_proj"].matrix, parts["v_proj"].matrix)
        heads = (batch.rows * batch.columns, -1, self.head_dim)
        queries, keys, values = (x.view(heads) for x in kernels.linears(hidden, matrices, norm))
        cos, sin = batch.angles(*angles)
        query_norm, key_norm = self.head_norms()
        kernels.rope_(queries, cos, sin, query_norm)
        kernels.rope_(keys, cos, sin, key_norm)
        normalised = partial(norm.reference, hidden)
        out = batch.attend(self.layer_idx, queries, keys, values, self.scaling, normalised)
        out = out.view(batch.rows, batch.columns, -1)
        return kernels.linear(out, parts["o_proj"].matrix, residual)


class GPT2Attention(Attention):
    """Goes into the stock block, whose layer norms and MLP stay as they are."""

    def forward(
        self, hidden: torch.Tensor, *, accel_batch: ForwardBatch, **unused: Any
    ) -> tuple[torch.Tensor, None]:
        """`hidden` is `[batch, columns, hidden]`."""
        parts: Any = self._modules
        joined = parts["c_attn"](hidden).flatten(0, 1).unflatten(1, (3, -1, self.head_dim))
        queries, keys, values = joined.transpose(0, 1).contiguous()
        out = accel_batch.attend(
            self.layer_idx, queries, keys, values, self.scaling, lambda: hidden
        )
        return parts["c_proj"](out.view(hidden.shape)), None


class FusedLayer(nn.Module):
    """Mixed into the stock layer's class, by which transformers finds its hidden states."""

    activation: str
    index: int
    decoder: Decoder | None

    def prepare(self, index: int, activation: str) -> None:
        """Call this once the children are final. Gemma and MoE layers get no `decoder`."""
        self.index, self.activation, self.decoder = index, activation, None
        parts: Any = self._modules
        attention, mlp = parts["self_attn"], parts["mlp"]
        if "pre_feedforward_layernorm" in parts or hasattr(mlp, "experts"):
            return
        query_norm, key_norm = attention.head_norms()
        self.decoder = Decoder(
            fused_norm(parts["input_layernorm"]),
            query_norm,
            key_norm,
            fused_norm(parts["post_attention_layernorm"]),
            attention.q_proj.matrix,
            attention.k_proj.matrix,
            attention.v_proj.matrix,
            attention.o_proj.matrix,
            mlp.gate_proj.matrix,
            mlp.up_proj.matrix,
            mlp.down_proj.matrix,
            activation,
            attention.scaling,
        )

    def forward(
        self,
        hidden_states: torch.Tensor,
        *,
        position_embeddings: tuple[torch.Tensor, torch.Tensor],
        accel_batch: ForwardBatch,
        **unused: Any,
    ) -> torch.Tensor:
        """`hidden_states` is `[batch, columns, hidden]`."""
        if self.decoder and accel_batch.is_plain_decode:
            operands = accel_batch.cache.store.operands(self.index)
            cos, sin = accel_batch.angles(*position_embeddings)
            buffer = accel_batch.score_buffer
            inputs = buffer.inputs_for(self.index, self.decoder) if buffer else None
            return decode_layer(self.decoder, *operands, hidden_states, cos, sin, inputs)

        parts: Any = self._modules
        attention, hidden = parts["self_attn"], hidden_states
        first, second = fused_norm(parts["input_layernorm"]), parts["post_attention_layernorm"]
        if "pre_feedforward_layernorm" not in parts:
            hidden = attention(hidden, first, position_embeddings, accel_batch, hidden)
            return self._mlp(hidden, fused_norm(second), add_input=True)
        # Gemma also normalises each branch's output.
        hidden = hidden + second(attention(hidden, first, position_embeddings, accel_batch, None))
        branch = self._mlp(hidden, fused_norm(parts["pre_feedforward_layernorm"]), add_input=False)
        return hidden + parts["post_feedforward_layernorm"](branch)

    def _mlp(self, hidden: torch.Tensor, norm: RMSNorm, add_input: bool) -> torch.Tensor:
        if hidden.shape[1] > MLP_ROWS:
            slices = hidden.split(MLP_ROWS, 1)
            return torch.cat([self._mlp(part, norm, add_input) for part in slices], 1)
        mlp: Any = self._modules["mlp"]
        parts = mlp._modules
        if "experts" in parts:
            return hidden + mlp(norm.reference(hidden))
        gate, up = parts["gate_proj"].matrix, parts["up_proj"].matrix
        inner = kernels.gated_linear(hidden, gate, up, self.activation, norm)
        return kernels.linear(inner, parts["down_proj"].matrix, hidden if add_input else None)
