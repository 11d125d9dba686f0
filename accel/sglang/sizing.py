"""Sizes the pool within SGLang's budget and limits."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from sglang.srt.mem_cache.allocation_sizing import get_req_to_token_row_width
from sglang.srt.model_executor.pool_configurator import MemoryPoolConfig, compute_swa_request_cap
from sglang.srt.runtime_context import get_memory, get_parallel, get_schedule

from accel.errors import AccelError, warn
from accel.sglang import eviction
from accel.sglang.layers import RankLayers
from accel.sglang.plan import Plan
from accel.sglang.speculation import draft_pool
from kvcache.eviction.pooled import state_bytes
from kvcache.eviction.rule import Rule
from kvcache.pool.capacity import NO_WINDOWS, RESIDUAL_SHARE, Capacity, Sizer, Windows
from kvcache.quantization.codecs import PAGE_TOKENS, pages_for

logger = logging.getLogger(__name__)

# SGLang's default when memory is not the limit.
MAX_REQUESTS = 2048
# Fewer pages would not hold a short prompt and its answer.
MIN_PAGES = 4


@dataclass(frozen=True)
class Layout:
    layers: RankLayers
    capacity: Capacity
    columns: int
    rule: Rule
    windowed: Collection[int]

    def pool_config(self) -> Any:
        tokens, window_tokens = self.capacity.tokens, self.capacity.window_pages * PAGE_TOKENS
        return MemoryPoolConfig(
            max_total_num_tokens=tokens,
            full_max_total_num_tokens=tokens if self.windowed else None,
            swa_max_total_num_tokens=window_tokens if self.windowed else None,
            max_running_requests=self.capacity.requests,
            mem_fraction_static=get_schedule().mem_fraction_static,
        )


def layout(plan: Plan, layers: RankLayers, configurator: Any, memory_before_load: int) -> Layout:
    columns = pages_for(get_req_to_token_row_width(configurator.model_config.context_len))
    specs, policy, scan, rule = layers.specs, layers.policy, layers.scan, eviction.pool_rule(plan)
    extras = (0, 0)
    if policy:
        extras = state_bytes(specs, policy, rule, layers.query_heads, layers.device)
    if scan and plan.is_cpu and not scan.memory.folder:
        # An index grows in steps. Past `scan.start`, a request's last step is partly empty.
        page = scan.index_bytes(specs, PAGE_TOKENS << 14) >> 14
        extras = (page + scan.index_bytes(specs, 1) // pages_for(scan.start), 0)
    windows = _windows(layers, configurator)
    extras = (extras[0] + draft_pool.page_bytes(configurator), extras[1])
    sizer = Sizer(specs, columns, not get_memory().disable_radix_cache, extras, windows)
    budget = _budget(plan, configurator._profile_available_bytes(memory_before_load))
    if plan.pool_bytes:
        budget -= draft_pool.fixed_bytes(configurator)
    tokens, asked = get_schedule().max_total_tokens, get_schedule().max_running_requests
    max_pages, fewest, most = tokens and tokens // PAGE_TOKENS, 1, MAX_REQUESTS
    if asked and configurator.server_args.max_running_requests is None:
        # This limit came with speculation, and its residual windows may not fit.
        most, asked = asked, None
    if configurator.mambaish_config:
        # Each running request holds several recurrent states.
        room = get_schedule().max_mamba_cache_size // configurator._calculate_mamba_ratio()
        most, asked = min(most, room), asked and min(asked, room)
    if policy:
        # Evicting requests are small, so more fit than the residual windows' usual share allows.
        typical = pages_for(rule.peak_tokens(configurator.model_config.context_len // 2))
        fewest = min(most, max(1, sizer.requests_within(budget, max_pages, typical)))
    requests = range(asked, asked + 1) if asked else range(fewest, most + 1)
    capacity = sizer.fit(budget, max_pages, requests)

    held, residuals = sizer.held_bytes(capacity), sizer.residual_bytes(capacity)
    if capacity.pages < MIN_PAGES:
        raise AccelError(
            f"the pool has room for only {capacity.tokens} tokens: residual windows for "
            f"{capacity.requests} requests take {residuals:,} of {budget:,} bytes; raise "
            "--accel-pool-gb or --max-total-tokens, or lower --max-running-requests"
        )
    if tokens and capacity.tokens + PAGE_TOKENS <= tokens:
        warn(f"only {capacity.tokens:,} of the {tokens:,} tokens that were asked for fit")
    if not asked and capacity.requests == 1 and residuals > RESIDUAL_SHARE * held:
        warn(f"the pool is so small that one residual window takes {residuals / held:.0%} of it")
    logger.info(
        "accel: %s pool of %d bytes for %d tokens and %d requests; residual windows take %.1f%%",
        *(plan.methods.kv, held, capacity.tokens, capacity.requests, 100 * residuals / held),
    )
    if windows.layers:
        logger.info(
            "accel: %d sliding-window layers hold %d tokens",
            *(len(windows.layers), capacity.window_pages * PAGE_TOKENS),
        )
    if scan:
        logger.info("accel: scanning by %s from %d tokens on", plan.methods.scan, scan.start)
    if policy:
        logger.info("accel: evicting by %s", plan.methods.eviction)
    return Layout(layers, capacity, columns, rule, windows.layers)


def limit_prompts(
    limits: tuple[int, int], context: int, capacity: int, **kwargs: Any
) -> tuple[int, int]:
    """A hook. Admission wants a spare page and a token more, so a longer prompt waits for ever."""
    return limits[0], min(limits[1], capacity - 2 * PAGE_TOKENS)


def _windows(layers: RankLayers, configurator: Any) -> Windows:
    if not configurator.is_hybrid_swa:
        return NO_WINDOWS
    ids, schedule = configurator.layer_info.swa_attention_layer_ids, get_schedule()
    indices = {use.layer for radix, use in layers.uses.items() if radix.layer_id in ids}
    context = configurator.model_config.context_len
    longest = max((layers.specs[index].window or context for index in indices), default=0)
    if longest > configurator.sliding_window_size + 1:
        raise AccelError(
            f"SGLang would free tokens inside this model's window of {longest}; "
            "add --disable-hybrid-swa-memory"
        )
    # A request may lock a cached prefix's window, and reserves another with a few spare pages.
    fewest = 2 * pages_for(min(configurator.sliding_window_size, context)) + 3
    if schedule._swa_full_tokens_ratio_explicitly_set:
        return Windows(indices, share=schedule.swa_full_tokens_ratio, fewest=fewest)
    if (schedule.chunked_prefill_size or 0) <= 0 or len(indices) == len(layers.specs):
        # A whole prompt is written before any of it is freed, or these are all the pages.
        return Windows(indices, share=1, fewest=fewest)
    one, two = (
        compute_swa_request_cap(
            page_size=PAGE_TOKENS,
            window=configurator.sliding_window_size,
            attn_dp_size=1,
            max_running_requests=requests,
        )
        for requests in (1, 2)
    )
    return Windows(indices, pages_for(two - one), pages_for(2 * one - two), fewest=fewest)


def _budget(plan: Plan, free: int) -> int:
    if plan.is_cpu:
        # Each rank has measured the same host memory.
        free //= get_parallel().tp_size * get_parallel().dp_size
    if plan.pool_bytes and plan.pool_bytes > free:
        raise AccelError(
            f"--accel-pool-gb asks for {plan.pool_bytes / 1e9:g} GB, and {free / 1e9:.1f} are "
            "free within --mem-fraction-static"
        )
    return plan.pool_bytes or free
