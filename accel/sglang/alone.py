"""Runs a model's layers on one sequence, outside the scheduler and without a KV pool."""

from typing import Any

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.runtime_context import get_forward

from accel.sglang.modules import body_of


def run_alone(model: Any, backend: Any, ids: torch.Tensor, positions: torch.Tensor) -> Any:
    """The final hidden states `[tokens, hidden]`, for `ids` and `positions` `[tokens]`."""
    lengths = ids.new_tensor([len(ids)])
    batch = ForwardBatch(
        forward_mode=ForwardMode.EXTEND,
        batch_size=1,
        input_ids=ids,
        positions=positions,
        req_pool_indices=torch.zeros_like(lengths),
        seq_lens=lengths,
        seq_lens_sum=len(ids),
        out_cache_loc=torch.zeros_like(ids),
    )
    with (
        get_forward().scoped(forward_batch=batch),
        forward_context(ForwardContext(backend), forward_batch=batch),
    ):
        return getattr(*body_of(model))(input_ids=ids, positions=positions, forward_batch=batch)
