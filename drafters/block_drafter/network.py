"""A trained network converted for the fast kernels."""

import functools
from typing import Any

import torch

from drafters.block_drafter.choosing import Chooser
from drafters.dflash.blocks import TokenTable
from drafters.dflash.network import Network
from drafters.dflash.shape import HYBRID_CONTEXT, KV_CONTEXT, Shape, Tables
from drafters.kernels.block_layer import BlockLayer
from drafters.kernels.weights import Converter
from drafters.methods.assembly import method_of, reader_of
from quant.kernels import RMSNorm
from quant.kernels.decoder import Decoder
from quant.weights import Weight

# Even a layer without a window keeps only this many tokens. Drafters are trained on fewer.
MAX_CONTEXT = 4096


class FastNetwork:
    """The weights, which all batches share. They are stored in `dtype`, on the tables' device."""

    def __init__(self, network: Network, tables: Tables, dtype: torch.dtype) -> None:
        self.network_shape, self.tables = network.shape, tables
        convert = Converter(tables.head.data.device, dtype)
        self.device, self.dtype, self._stored_dtype = convert.device, convert.compute_dtype, dtype
        has_aux_hidden = network.shape.context != KV_CONTEXT
        self.fuse = convert.linear(network.fc) if has_aux_hidden else None
        self.final_norm = convert.norm(network.norm)
        sizes = (network.shape.vocabulary, network.shape.embedding_scale)
        self.chooser = Chooser(network.markov_head, tables, convert, *sizes)
        self.method = (method := method_of(network)) and convert.module(method)
        self.reader = (reader := reader_of(network)) and convert.module(reader)
        self.constants: dict[str, object] = {}
        self._draft_rows: dict[TokenTable, Weight] = {}
        # Without aux hidden states, the layers get no context to normalise.
        norm = convert.norm(network.hidden_norm) if has_aux_hidden else self.final_norm
        self.layers = [_fast_layer(layer, norm, network.shape, convert) for layer in network.layers]
        self.max_window = max(layer.window for layer in self.layers)
        # A hybrid drafter has a second set of K and V, for the target's cache.
        self.kv_layers = len(self.layers) * (2 if network.shape.context == HYBRID_CONTEXT else 1)

    def draft_rows(self, table: TokenTable) -> Weight:
        """The table's rows for the draft vocabulary."""
        if table not in self._draft_rows:
            self._draft_rows[table] = Weight(table(self.chooser.ids).to(self._stored_dtype))
        return self._draft_rows[table]

    @functools.cached_property
    def embedding_transposed(self) -> Weight:
        return Weight(self.chooser.embed(self.chooser.ids).T.to(self._stored_dtype))


def _fast_layer(layer: Any, context_norm: RMSNorm, shape: Shape, convert: Converter) -> BlockLayer:
    attn, mlp = layer.self_attn, convert.mlp(layer.mlp, layer.post_attention_layernorm)
    norm, q_norm, k_norm = map(convert.norm, (layer.input_layernorm, attn.q_norm, attn.k_norm))
    q, k, v, o = map(convert.linear, (attn.q_proj, attn.k_proj, attn.v_proj, attn.o_proj))
    scale = shape.dim**-0.5
    weights = Decoder(
        norm, q_norm, k_norm, mlp.norm, q, k, v, o, mlp.gate, mlp.up, mlp.down, "silu", scale
    )
    window = min(attn.layer_mask.window or MAX_CONTEXT, MAX_CONTEXT)
    return BlockLayer(
        weights, context_norm, shape.dim, shape.block, window, attn.layer_mask.is_causal
    )
