"""Extends SGLang's PyTorch attention to the blocks that its drafters draft and verify."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.memory_pool import KVWriteLoc

from accel.sglang import BLOCKS_BACKEND
from drafters.dflash.shape import LayerMask


class BlocksBackend(TorchNativeAttnBackend):
    """`step` is the number of tokens that an EAGLE drafter has added since the batch's lengths."""

    def __init__(self, runner: Any, step: int | None = None) -> None:
        super().__init__(runner)
        self._step = step

    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        **kwargs: Any,
    ) -> Any:
        """`q` is `[tokens, query_heads * dim]`; `k` and `v` are `[tokens, heads, dim]`."""
        rows, kind = forward_batch.req_pool_indices, forward_batch.forward_mode
        if self._step is not None:
            lengths = forward_batch.seq_lens + self._step
        elif kind.is_target_verify():
            lengths = forward_batch.seq_lens
        elif kind.is_draft_extend_v2():
            lengths = forward_batch.extend_prefix_lens
        else:
            return super().forward(q, k, v, layer, forward_batch, save_kv_cache, **kwargs)
        if save_kv_cache:
            place = KVWriteLoc(forward_batch.out_cache_loc)
            self.kv_layers.layer(layer.layer_id).store(layer, place, k, v)
        blocks = q.reshape(len(rows), -1, layer.tp_q_head_num, layer.qk_head_dim)
        new_slots = forward_batch.out_cache_loc.view(len(rows), -1)
        table, outs = self.req_to_token_pool.req_to_token, []
        for row, length, queries, new in zip(rows, lengths, blocks, new_slots, strict=True):
            outs.append(self._attend(layer, queries, torch.cat((table[row, :length], new))))
        return torch.cat(outs)

    def _attend(self, layer: Any, queries: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        """`queries` `[n, heads, dim]` are those of the last of a request's `slots` `[tokens]`."""
        # SGLang's window does not count the token itself.
        window = layer.sliding_window_size + 1 if layer.sliding_window_size > 0 else None
        layer_mask = LayerMask(window, layer.attn_type != AttentionType.ENCODER_ONLY)
        positions = torch.arange(len(slots))
        mask = layer_mask.allows(positions[-len(queries) :, None] - positions)
        stored = self.kv_layers.read(layer.layer_id)
        parts = (queries, stored.key()[slots], stored.value()[slots])
        q, k, v = (part.to(queries.dtype).transpose(0, 1)[None] for part in parts)
        out = F.scaled_dot_product_attention(q, k, v, mask, scale=layer.scaling, enable_gqa=True)
        return out[0].transpose(0, 1).flatten(1)


class DraftSteps:
    """A backend for each of an EAGLE drafter's steps."""

    needs_cpu_seq_lens = False

    def __init__(self, runner: Any, steps: int) -> None:
        self.attn_backends = [BlocksBackend(runner, step) for step in range(steps)]

    def init_forward_metadata(self, forward_batch: Any) -> None:
        """Each step finds its slots as it runs."""


def offer_to_eagle(
    factory: Any,
    flag: str,
    makers: dict[str, Callable[[], Any]],
    error: str,
    stamps_children: bool = False,
) -> None:
    """Before EAGLE picks a backend from its closed list. Only that of its steps has children."""
    runner, steps = factory.draft_model_runner, factory.speculative_num_steps
    backend = DraftSteps(runner, steps) if stamps_children else BlocksBackend(runner)
    makers[BLOCKS_BACKEND] = lambda: (BLOCKS_BACKEND, backend)
