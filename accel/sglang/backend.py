"""Adapts `PoolAttention` to SGLang's attention backend interface."""

from typing import Any

from sglang.srt.layers.attention.base_attn_backend import AttentionBackend

from accel.sglang.attention import PoolAttention
from accel.sglang.observed import attentions_of


class Backend(PoolAttention, AttentionBackend):
    needs_cpu_seq_lens = False

    def __init__(self, runner: Any) -> None:
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.runner_ids = runner.runner_ids
        pool, slots = runner.token_to_kv_pool, runner.req_to_token_pool.req_to_token
        super().__init__(pool.shared, slots, pool.evictor, pool.scanner)
        for module in attentions_of(runner.model) if pool.evictor else ():
            module.register_forward_pre_hook(self.keep_input, with_kwargs=True)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """The pool's tables already have fixed addresses, and a row for every request."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1
