"""Eviction in SGLang's scheduler: how many tokens a request will hold, and the pages it frees.

Public methods that take `result` or return `Arguments` are hooks.
"""

import bisect
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from sglang.srt.runtime_context import get_schedule, get_spec

from accel.compression.stages.eviction import rule_of
from accel.sglang.plan import Plan
from kvcache.eviction.pooled import PoolEvictor, in_whole_pages
from kvcache.eviction.rule import EVICT_EVERY, Rule
from kvcache.quantization.codecs import PAGE_TOKENS

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def pool_rule(plan: Plan) -> Rule:
    """The plan's eviction rule, or one that keeps everything."""
    settings = plan.methods.eviction
    return in_whole_pages(rule_of(settings) if settings else Rule(0, 0, keep=1))


class Scheduling:
    evictor: PoolEvictor

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._running: dict[int, Any] = {}
        self._slots: torch.Tensor
        self._allocator: Any

    def may_evict(self, request: Any) -> bool:
        end = _max_length(request)
        return self._rule.keep != 1 and end - end % EVICT_EVERY > self._rule.budget_at(end)

    def max_shared(self, request: Any) -> int | None:
        """A cached prefix cannot be evicted, so it may use only half of the kept tokens' budget."""
        if not self.may_evict(request):
            return None
        room = self._rule.budget_at(len(request.origin_input_ids)) - self._rule.window
        return room // 2

    def admit(self, batch: Any, request: Any, cached: int) -> None:
        self._slots = batch.req_to_token_pool.req_to_token
        self._allocator, row = batch.token_to_kv_pool_allocator, request.kv.req_pool_idx
        if self.may_evict(request):
            self._running[row] = request
            self.evictor.admit(row, cached, len(request.origin_input_ids))

    def around(self, batch: Any, verified: Any = None) -> AbstractContextManager[None]:
        """Wrap one forward pass. A verify pass has `batch=None`, and its batch in `verified`."""
        rows = (verified if batch is None else batch).req_pool_indices.tolist()
        is_prefill = batch is not None and batch.forward_mode.is_extend()
        if is_prefill:
            lengths, counts = batch.prefix_lens, batch.extend_lens
        elif batch is None:
            block, lengths = verified.spec_info, verified.seq_lens.tolist()
            is_padded = block.counts is None
            counts = [block.draft_token_num] * len(rows) if is_padded else block.counts.tolist()
        else:
            lengths, counts = (batch.seq_lens - 1).tolist(), [1] * len(rows)
        return self.around_step(rows, lengths, counts, is_prefill)

    @contextmanager
    def around_step(
        self, rows: Sequence[int], lengths: Sequence[int], counts: Sequence[int], is_prefill: bool
    ) -> Iterator[None]:
        """Evict after a prefill at once. Decoded tokens may be rolled back, so they wait a step."""
        self._evict(rows, lengths)
        yield
        self.evictor.commit(rows, counts)
        if is_prefill:
            self._evict(rows, list(map(sum, zip(lengths, counts, strict=True))))

    def release(self, request: Any, *args: Any, **kwargs: Any) -> None:
        if self._running.pop(row := request.kv.req_pool_idx, None):
            self.evictor.forget(row)

    def charge_prompt(self, result: tuple[int, int], adder: Any, request: Any) -> tuple[int, int]:
        if not self.may_evict(request):
            return result
        prompt = len(request.full_untruncated_fill_ids)
        peak = max(self._prefill_peak(prompt), self._decode_peak(_max_length(request)))
        return min(result[0], peak - request.prefix_len), result[1]

    def charge_running(self, result: float, adder: Any, request: Any) -> float:
        return min(result, self._growth(request, request.kv.kv_allocated_len))

    def charge_admitted(
        self, adder: Any, cached: int, extend: int, answer: int, *args: Any, **kwargs: Any
    ) -> Arguments:
        request = adder.can_run_list[-1]
        answer = min(answer, self._growth(request, request.extend_end))
        return (adder, cached, extend, answer, *args), kwargs

    def grows_to_its_end(self, result: bool, adder: Any, request: Any) -> bool:
        return result and not self.may_evict(request)

    def lift_length_limit(self, context: int, capacity: int, **kwargs: Any) -> Arguments:
        return (context, self._longest(capacity)), kwargs

    def lift_answer_limit(self, allocator: Any, **kwargs: Any) -> Arguments:
        return (allocator,), kwargs | {"token_capacity": self._longest(kwargs["token_capacity"])}

    def _evict(self, rows: Sequence[int], lengths: Sequence[int]) -> None:
        for row, length in zip(rows, lengths, strict=True):
            if row not in self._running:
                continue
            if (pages := self.evictor.free_pages(row, length, self._slots)) is not None:
                self._allocator.free_page_ids(pages)
                self._running[row].skip_radix_cache_insert = True

    def _growth(self, request: Any, allocated: int) -> int:
        held = allocated - self.evictor.evicted(request.kv.req_pool_idx)
        return max(0, self._decode_peak(_max_length(request)) - held - -held % PAGE_TOKENS)

    def _decode_peak(self, end: int) -> int:
        """SGLang allocates up to two draft blocks ahead."""
        most = self._rule.peak_tokens(end) + 2 * (get_spec().speculative_num_draft_tokens or 0)
        return most + -most % PAGE_TOKENS

    def _prefill_peak(self, prompt: int) -> int:
        """SGLang reserves one spare page for each request that it admits."""
        chunk = get_schedule().chunked_prefill_size
        return self._rule.peak_tokens(prompt) + (chunk if chunk > 0 else prompt) + PAGE_TOKENS

    def _longest(self, capacity: int) -> int:
        """The longest sequence that an empty pool can prefill, as it must after a retraction."""

        def peak(length: int) -> int:
            return max(self._prefill_peak(length), self._decode_peak(length))

        return max(capacity, bisect.bisect_left(range(1 << 30), capacity, key=peak) - 1)


def skip_gaps(allocator: Any, *pages: torch.Tensor) -> Arguments:
    """Evicted positions point to page 0, SGLang's padding page, which must never be freed."""
    return (allocator, *(ids[ids > 0] for ids in pages)), {}


def _max_length(request: Any) -> int:
    return len(request.origin_input_ids) + int(request.sampling_params.max_new_tokens)
