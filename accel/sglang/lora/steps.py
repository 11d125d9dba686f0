"""Keeps the adapters' routing right where accel runs the model's layers on its own terms."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sglang.srt.runtime_context import get_forward


@contextmanager
def adapters_for(manager: Any, rows: Sequence[int], counts: Sequence[int]) -> Iterator[None]:
    """Route one step of the current prefill: `counts` tokens of the requests in `rows`.

    `manager` is SGLang's `LoRAManager`, or None.
    """
    if manager is None:
        yield
        return
    whole = get_forward().forward_batch
    adapters = dict(zip(whole.req_pool_indices.tolist(), whole.lora_ids, strict=False))
    step = copy.copy(whole)
    step.batch_size, step.lora_ids = len(rows), [adapters[row] for row in rows]
    step.extend_seq_lens_cpu, step.extend_num_tokens = list(counts), sum(counts)
    step.extend_seq_lens = whole.extend_seq_lens.new_tensor(counts)
    # The head runs once, on the whole batch.
    step.return_logprob = step.is_prefill_only = False
    manager.prepare_lora_batch(step)
    try:
        yield
    finally:
        manager.prepare_lora_batch(whole)


def forget_routing(worker: Any, batch: Any, *args: Any, **kwargs: Any) -> None:
    """A hook before a forward pass. The probe may run first, and must see the base model.

    A verify pass has `batch=None`, and is routed already.
    """
    if batch is not None and (manager := worker.model_runner.lora_manager):
        manager.reset_lora_batch()
