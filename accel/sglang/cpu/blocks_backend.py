"""Extends SGLang's PyTorch attention to the blocks that its DFLASH drafts and verifies."""

from typing import Any

import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.memory_pool import KVWriteLoc

from drafters.dflash.network import attend
from drafters.dflash.shape import LayerMask


class BlocksBackend(TorchNativeAttnBackend):
    def forward_extend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
    ) -> Any:
        """`q` is `[tokens, query_heads * dim]`; `k` and `v` are `[tokens, heads, dim]`."""
        if not forward_batch.forward_mode.is_target_verify():
            return super().forward_extend(q, k, v, layer, forward_batch, save_kv_cache)
        self.kv_layers.layer(layer.layer_id).store(
            layer, KVWriteLoc(forward_batch.out_cache_loc), k, v
        )
        stored = self.kv_layers.read(layer.layer_id)
        # SGLang's window does not count the token itself.
        window = layer.sliding_window_size + 1 if layer.sliding_window_size > 0 else None
        layer_mask = LayerMask(window, layer.attn_type != AttentionType.ENCODER_ONLY)
        rows, lengths = forward_batch.req_pool_indices, forward_batch.seq_lens.tolist()
        blocks = q.reshape(len(rows), -1, layer.tp_q_head_num, layer.qk_head_dim)
        new_slots = forward_batch.out_cache_loc.view(len(rows), -1)
        outs = []
        for row, length, queries, new in zip(rows, lengths, blocks, new_slots, strict=True):
            slots = torch.cat((self.req_to_token_pool.req_to_token[row, :length], new))
            positions = torch.arange(len(slots))
            mask = layer_mask.allows(positions[length:, None] - positions)
            outs.append(attend(queries, stored.key()[slots], stored.value()[slots], mask=mask))
        return torch.cat(outs)
