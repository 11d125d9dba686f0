"""Eviction and the key scan."""

from typing import Any

from accel.sglang.features.base import AFTER, BEFORE, Arguments, Feature, Hook
from accel.sglang.features.targets import ADDER
from accel.sglang.plan import Plan
from kvcache.eviction.rule import PREFILL_CHUNK

GPU_CHUNK_TOKENS = 4 * PREFILL_CHUNK
_OURS = "host:Host.scheduling"
_RELEASE = "mem_cache.common:release_kv_cache"


def _arguments(plan: Plan, given: Any) -> Arguments:
    # The overlap scheduler would read a request's pages while a forward pass compacts them.
    needed: Arguments = {"disable_overlap_schedule": True}
    if given.chunked_prefill_size is None:
        needed["chunked_prefill_size"] = PREFILL_CHUNK if plan.is_cpu else GPU_CHUNK_TOKENS
    return needed


FEATURES = (
    Feature(
        "eviction",
        lambda plan: plan.methods.eviction,
        (
            Hook(f"{ADDER}._prefill_charge", AFTER, f"{_OURS}.charge_prompt"),
            Hook(f"{ADDER}._update_prefill_budget", BEFORE, f"{_OURS}.charge_admitted"),
            Hook(
                f"{ADDER}._get_running_request_total_token_offset", AFTER, f"{_OURS}.charge_running"
            ),
            Hook(f"{ADDER}._exact_length", AFTER, f"{_OURS}.grows_to_its_end"),
            Hook("managers.utils:get_request_length_limits", BEFORE, f"{_OURS}.lift_length_limit"),
            Hook(
                "mem_cache.allocator.base:BaseTokenToKVPoolAllocator.max_new_tokens_for_memory",
                BEFORE,
                f"{_OURS}.lift_answer_limit",
            ),
            Hook(_RELEASE, BEFORE, f"{_OURS}.release"),
            Hook(
                "mem_cache.allocator.paged:PagedTokenToKVPoolAllocator._release_page_ids",
                BEFORE,
                "eviction:skip_gaps",
            ),
        ),
        _arguments,
    ),
    Feature(
        "the key scan",
        lambda plan: plan.methods.scan,
        (Hook(_RELEASE, BEFORE, "host:Host.release_indexes"),),
        # Each request has a separate index, and its kernel launches depend on its length.
        lambda plan, given: {"disable_decode_cuda_graph": True},
    ),
)
