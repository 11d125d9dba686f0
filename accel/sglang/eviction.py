"""Eviction in SGLang's scheduler: how many tokens a request will hold, and the pages it frees.

Public methods that take `original` or `result`, or return `Arguments`, are hooks.
"""

import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from sglang.srt.mem_cache.base_prefix_cache import window_sub_pool_of
from sglang.srt.runtime_context import get_schedule, get_spec

from accel.compression.stages.eviction import rule_of
from accel.sglang.plan import Plan
from kvcache.eviction.pooled import PoolEvictor, in_whole_pages
from kvcache.eviction.rule import EVICT_EVERY, Rule
from kvcache.quantization.codecs import PAGE_TOKENS, pages_for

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
        self._batch: Any = None
        # What the running pass has given up: page ids, and slots that have left sliding windows.
        self._pages: list[torch.Tensor] = []
        self._behind_windows: list[torch.Tensor] = []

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

    def run_batch(
        self, original: Callable[..., Any], scheduler: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Free the evicted pages once the pass has been launched, on the scheduler's stream.

        A pass evicts on its own stream. The scheduler's waits for it, and the host does not.
        """
        self._batch = batch
        result = original(scheduler, batch, *args, **kwargs)
        self._batch = None
        if self._pages or self._behind_windows:
            scheduler.wait_for_launched_forward()
        # A window's page is found through the full one, so it goes first.
        if self._behind_windows:
            self._allocator.free_swa_segment(torch.cat(self._behind_windows), start_pos=0)
        if self._pages:
            full = self._allocator.full_attn_allocator if self._has_windows else self._allocator
            full.free_page_ids(torch.cat(self._pages))
        self._pages, self._behind_windows = [], []
        return result

    def around(self) -> AbstractContextManager[None]:
        """Wrap the forward pass of the scheduler's batch, whose lengths the host knows."""
        batch = self._batch
        rows, mode = [request.kv.req_pool_idx for request in batch.reqs], batch.forward_mode
        if mode.is_extend() and not mode.is_target_verify():
            return self.around_step(rows, batch.prefix_lens, batch.extend_lens, True)
        if batch.spec_algorithm.is_none():
            # Under the overlap scheduler, a request's own length lags behind.
            lengths = (batch.seq_lens_cpu - 1).tolist()
        else:
            lengths = [request.seqlen - 1 for request in batch.reqs]
        return self.around_step(rows, lengths, (), False)

    @contextmanager
    def around_step(
        self, rows: Sequence[int], lengths: Sequence[int], counts: Sequence[int], is_prefill: bool
    ) -> Iterator[None]:
        """Evict after a prefill at once. Decoded tokens may be rolled back, so they wait a step."""
        self._leave_windows(rows, lengths)
        self._note(rows, self.evictor.evict(rows, lengths, self._slots))
        yield
        if is_prefill:
            self._leave_windows(rows, list(map(sum, zip(lengths, counts, strict=True))))
        self._note(rows, self.evictor.commit(rows, lengths, self._slots, is_prefill))

    def release(
        self, original: Callable[..., None], request: Any, *args: Any, **kwargs: Any
    ) -> None:
        row = request.kv.req_pool_idx
        original(request, *args, **kwargs)
        self._running.pop(row, None)
        self.evictor.forget(row)

    def skip_gap(
        self, cache: Any, kv: Any, ranges: Sequence[tuple[int, int]], **kwargs: Any
    ) -> Arguments:
        """Before a row's positions are freed: the evicted ones have no pages."""
        if gap := self.evictor.gap(kv.req_pool_idx):
            sides = [((a, min(b, gap.start)), (max(a, gap.stop), b)) for a, b in ranges]
            ranges = [(start, stop) for pair in sides for start, stop in pair if start < stop]
        return (cache, kv, ranges), kwargs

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

    @property
    def _has_windows(self) -> bool:
        """Whether sliding-window layers have pages of their own."""
        return hasattr(self._allocator, "swa_attn_allocator")

    def _note(self, rows: Sequence[int], freed: list[torch.Tensor]) -> None:
        self._pages += freed
        for row in rows if freed else ():
            if self.evictor.gap(row):
                self._running[row].skip_radix_cache_insert = True

    def _leave_windows(self, rows: Sequence[int], lengths: Sequence[int]) -> None:
        """Take the window pages that SGLang would free later, before eviction moves their slots."""
        if not self._has_windows:
            return
        name, pages, parts = (
            window_sub_pool_of(self._allocator),
            pages_for(self.evictor.sliding_window),
            [],
        )
        for row, length in zip(rows, lengths, strict=True):
            if request := self._running.get(row):
                kv, stop = request.kv, (length // PAGE_TOKENS - pages) * PAGE_TOKENS
                start = max(kv.get_evicted_seqlen(name), kv.window_dead_lo(PAGE_TOKENS))
                if start < stop:
                    parts.append(self._slots[row, start:stop])
                    kv.set_evicted_seqlen(name, stop)
        if parts:
            self._behind_windows.append(torch.cat(parts))

    def _growth(self, request: Any, allocated: int) -> int:
        held = allocated - len(self.evictor.gap(request.kv.req_pool_idx))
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


def _max_length(request: Any) -> int:
    return len(request.origin_input_ids) + int(request.sampling_params.max_new_tokens)
