"""What the attention backend does. It imports no SGLang, so recorded batches replay anywhere."""

from typing import Any

import torch

from kvcache import kernels
from kvcache.layer import Batch, Mode
from kvcache.serving.pool import SharedPool


class PoolAttention:
    """`batch` and `mode` describe the forward that is running.

    Args:
        slots: int32 `[rows, positions]`, SGLang's table of each token's place.
    """

    batch: Batch
    mode: Mode

    def __init__(self, pool: SharedPool, slots: torch.Tensor) -> None:
        self.pool, self._slots = pool, slots

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        kind, lengths = forward_batch.forward_mode, forward_batch.seq_lens
        self.mode = "decode" if kind.is_decode_or_idle() or kind.is_target_verify() else "prefill"
        if self.mode == "prefill":
            lengths, counts = forward_batch.extend_prefix_lens, forward_batch.extend_seq_lens
            most = max(forward_batch.extend_seq_lens_cpu)
        elif kind.is_target_verify():
            most = forward_batch.spec_info.draft_token_num
            if (counts := getattr(forward_batch.spec_info, "counts", None)) is None:
                counts = torch.full_like(lengths, most)
        else:
            lengths, counts, most = lengths - 1, torch.ones_like(lengths), 1
        rows = forward_batch.req_pool_indices
        self.batch = self.pool.batch(self._slots, rows, lengths, counts, most)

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
