"""The network in plain PyTorch, under the tensor names of published checkpoints.

It runs many blocks of whole sequences at once, for training. `drafters.block_drafter` decodes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from drafters.dflash.shape import KV_CONTEXT, MLP_HEAD, TABLE_HEAD, Angles, LayerMask, Shape
from quant.kernels.rope import rotate


class Layout(NamedTuple):
    """A packed batch: all the sequences' contexts first, and then all their blocks' rows."""

    context_sizes: list[int]
    row_sizes: list[int]
    angles: Angles
    masks: dict[LayerMask, list[torch.Tensor]]


class Network(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, hidden = shape, shape.hidden
        if shape.context != KV_CONTEXT:
            self.fc = nn.Linear(len(shape.layer_ids) * hidden, hidden, bias=False)
            self.hidden_norm = nn.RMSNorm(hidden, shape.eps)
        self.norm = nn.RMSNorm(hidden, shape.eps)
        self.layers = nn.ModuleList(Layer(shape, layer_mask) for layer_mask in shape.layer_masks)
        self.markov_head: nn.Module | None = None
        if shape.markov == MLP_HEAD:
            self.markov_head = MLPHead(hidden, shape.markov_rank, shape.eps)
        elif shape.markov == TABLE_HEAD:
            self.markov_head = TableHead(shape)

    def context(self, features: torch.Tensor) -> torch.Tensor:
        """`[tokens, hidden]` for `features` `[tokens, aux_layers * hidden]`."""
        return self.hidden_norm(self.fc(features).to(features.dtype))

    def layout(
        self, lengths: list[int], anchors: Sequence[torch.Tensor], dtype: torch.dtype
    ) -> Layout:
        """`lengths` are the contexts'. Each sequence's `anchors` `[its blocks]` are positions."""
        device, block = anchors[0].device, self.shape.block
        contexts = [torch.arange(length, device=device) for length in lengths]
        slots = [(at[:, None] + torch.arange(block, device=device)).flatten() for at in anchors]
        masks: dict[LayerMask, list[torch.Tensor]] = {mask: [] for mask in self.shape.layer_masks}
        for context, positions, at in zip(contexts, slots, anchors, strict=True):
            starts = at.repeat_interleave(block)
            # The target's features at the anchor would leak the first drafted token.
            is_visible = torch.cat((context < starts[:, None], starts == starts[:, None]), 1)
            distances = positions[:, None] - torch.cat((context, positions))
            for layer_mask, found in masks.items():
                found.append(is_visible & layer_mask.allows(distances))
        angles = self.shape.angles(torch.cat(contexts + slots), dtype)
        return Layout(lengths, [len(positions) for positions in slots], angles, masks)


class Layer(nn.Module):
    def __init__(self, shape: Shape, layer_mask: LayerMask) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(shape.hidden, shape.eps)
        self.self_attn = Attention(shape, layer_mask)
        self.post_attention_layernorm = nn.RMSNorm(shape.hidden, shape.eps)
        self.mlp = MLP(shape.hidden, shape.inner, shape.hidden)

    def forward(self, x: torch.Tensor, context: torch.Tensor, layout: Layout) -> torch.Tensor:
        """`x` is `[rows, hidden]`, and `context`, which no layer changes, `[tokens, hidden]`."""
        x = x + self.self_attn(self.input_layernorm(x), context, layout)
        return x + self.mlp(self.post_attention_layernorm(x))


class Attention(nn.Module):
    def __init__(self, shape: Shape, layer_mask: LayerMask) -> None:
        super().__init__()
        self.layer_mask, self.dim = layer_mask, shape.dim
        self.q_proj, self.k_proj, self.v_proj = (
            nn.Linear(shape.hidden, heads * shape.dim, shape.has_bias)
            for heads in (shape.heads, shape.kv_heads, shape.kv_heads)
        )
        self.o_proj = nn.Linear(shape.heads * shape.dim, shape.hidden, shape.has_bias)
        self.q_norm, self.k_norm = (nn.RMSNorm(shape.dim, shape.eps) for _ in range(2))

    def forward(self, x: torch.Tensor, context: torch.Tensor, layout: Layout) -> torch.Tensor:
        """The arguments are as in `Layer.forward`."""
        both, heads = torch.cat((context, x)), (-1, self.dim)
        cos, sin = layout.angles
        queries = self.q_norm(self.q_proj(x).unflatten(1, heads).to(x.dtype))
        queries = rotate(queries, cos[len(context) :], sin[len(context) :])
        keys = rotate(self.k_norm(self.k_proj(both).unflatten(1, heads).to(x.dtype)), cos, sin)
        sizes, count = layout.context_sizes + layout.row_sizes, len(layout.row_sizes)
        kv = [part.split(sizes) for part in (keys, self.v_proj(both).unflatten(1, heads))]
        masks = layout.masks[self.layer_mask]
        outs = [
            attend(q, *(torch.cat((part[i], part[count + i])) for part in kv), mask=mask)
            for i, (q, mask) in enumerate(zip(queries.split(layout.row_sizes), masks, strict=True))
        ]
        return self.o_proj(torch.cat(outs))


def attend(*parts: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """`[rows, heads * dim]` from queries, keys and values `[n, its heads, dim]`.

    `mask` is `[rows, keys]`.
    """
    queries, keys, values = (part.transpose(0, 1)[None] for part in parts)
    if queries.is_cpu and torch.is_autocast_enabled("cpu"):
        # A CPU's fused attention is slow in bfloat16, especially its backward pass.
        scores = (queries * queries.shape[3] ** -0.5).reshape(keys.shape[1], -1, keys.shape[3])
        scores = (scores @ keys[0].mT).unflatten(1, (-1, queries.shape[2]))
        scores = scores if mask is None else scores + torch.where(mask, 0, -1e9).to(scores.dtype)
        out = (scores.softmax(3).flatten(1, 2) @ values[0]).view(queries.shape)
    elif queries.is_cuda:
        # Each sequence has its own length, and cuDNN would build a plan for each. The other kernel
        # that takes a mask does not take grouped heads.
        group = queries.shape[1] // keys.shape[1]
        keys, values = (part.repeat_interleave(group, 1) for part in (keys, values))
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            out = F.scaled_dot_product_attention(queries, keys, values, mask)
    else:
        out = F.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True)
    return out[0].transpose(0, 1).flatten(1)


class MLP(nn.Module):
    def __init__(self, inputs: int, inner: int, outputs: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(inputs, inner, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(inner, outputs, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """`x` is `[..., inputs]`."""
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class TableHead(nn.Module):
    """DSpark's Markov head: a low-rank table of logits for each previous token."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(shape.vocabulary, shape.markov_rank)
        self.markov_w2 = nn.Linear(shape.markov_rank, shape.head_rows or shape.vocabulary, False)


class MLPHead(nn.Module):
    """A Markov head without tables, so it is small and handles tokens unseen in training."""

    def __init__(self, hidden: int, inner: int, eps: float) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(2 * hidden, eps)
        self.mlp = MLP(2 * hidden, inner, hidden)

    def forward(self, states: torch.Tensor, previous: torch.Tensor) -> torch.Tensor:
        """Corrects `states` by the previous tokens' embeddings. Both are `[..., hidden]`."""
        return states + self.mlp(self.norm(torch.cat((states, previous), -1)))
