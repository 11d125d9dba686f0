"""Adapts `PoolAttention` to SGLang's attention backend interface."""

from typing import Any

from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.verify_mask import maybe_create_verify_mask
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import eager_on_graph
from sglang.srt.runtime_context import get_spec

from accel.sglang.attention import PoolAttention


class Backend(PoolAttention, AttentionBackend):
    needs_cpu_seq_lens = False
    verify_mask: Any = None

    def __init__(self, runner: Any) -> None:
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.runner_ids = runner.runner_ids
        pool, slots = runner.token_to_kv_pool, runner.req_to_token_pool.req_to_token
        super().__init__(pool.shared, slots, pool.layers.uses, pool.evictor, pool.scanner)
        self.attuner = pool.attuner
        for attention in pool.layers.attentions if pool.evictor else ():
            attention.module.register_forward_pre_hook(self.keep_input, with_kwargs=True)
        if runner.spec_algorithm.is_eagle():
            # A chain needs no mask. Without this small one, EAGLE fills one for the whole context.
            self.verify_mask = maybe_create_verify_mask(
                is_draft_runner=False,
                skip_prefill=False,
                max_bs=len(slots),
                max_kv_len=0,
                num_draft_tokens=get_spec().speculative_num_draft_tokens,
                device=slots.device,
                is_read=False,
            )

    def _keep(self, hidden: Any) -> None:
        """A prefill graph runs no hooks when it is replayed, but does run this break."""
        keep = super()._keep
        (eager_on_graph(keep) if self.mode == "prefill" else keep)(hidden)

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, graph_rows: Any) -> None:
        """Our tables do not depend on the drafted tokens."""

    def forward_extend(self, *args: Any, **kwargs: Any) -> Any:
        """SGLang's backend for models with recurrent layers calls these, and not `forward`."""
        return self.forward(*args, **kwargs)

    forward_decode = forward_extend

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """The pool's tables already have fixed addresses, and a row for every request."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1
