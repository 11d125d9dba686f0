"""The attention backend."""

from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend

from kvcache import kernels
from kvcache.layer import Batch, Mode
from kvcache.serving.pool import SharedPool


class Backend(AttentionBackend):
    """`batch` and `mode` describe the forward that is running."""

    batch: Batch
    mode: Mode
    needs_cpu_seq_lens = False

    def __init__(self, runner: Any) -> None:
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.runner_ids = runner.runner_ids
        self.pool: SharedPool = runner.token_to_kv_pool.shared

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        kind, lengths = forward_batch.forward_mode, forward_batch.seq_lens
        self.mode = "decode" if kind.is_decode_or_idle() or kind.is_target_verify() else "prefill"
        if self.mode == "prefill":
            lengths, counts = forward_batch.extend_prefix_lens, forward_batch.extend_seq_lens
        elif not kind.is_target_verify():
            lengths, counts = lengths - 1, torch.ones_like(lengths)
        elif (counts := getattr(forward_batch.spec_info, "counts", None)) is None:
            counts = torch.full_like(lengths, forward_batch.spec_info.draft_token_num)
        slots = self.req_to_token_pool.req_to_token
        self.batch = self.pool.batch(slots, forward_batch.req_pool_indices, lengths, counts)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """The pool's tables already have fixed addresses, and a row for every request."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
    ) -> torch.Tensor:
        """`q` is `[tokens, query_heads * dim]`; `k` and `v` are `[tokens, heads, dim]`."""
        if not save_kv_cache:
            raise NotImplementedError("this model writes its cache itself, which accel's forbids")
        queries, keys, values = (
            x.reshape(len(x), -1, layer.head_dim).contiguous() for x in (q, k, v)
        )
        pages = self.pool.layers[layer.layer_id]
        return kernels.write_and_attend(
            pages, self.batch, self.mode, queries, keys, values, layer.scaling
        ).flatten(1)
