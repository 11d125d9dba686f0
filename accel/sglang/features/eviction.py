"""Eviction and the key scan."""

from typing import Any

from accel.errors import AccelError
from accel.sglang.features.base import AFTER, AROUND, BEFORE, Arguments, Feature, Hook
from accel.sglang.features.targets import ADDER
from accel.sglang.plan import Plan
from kvcache.eviction.rule import PREFILL_CHUNK
from kvcache.quantization.codecs import pages_for

GPU_CHUNK_TOKENS = 4 * PREFILL_CHUNK
_OURS = "host:Host.scheduling"
_RELEASE = "mem_cache.common:release_kv_cache"


def _check_windows(plan: Plan) -> None:
    """Eviction reorders and frees the slots by which a sliding window finds its pages."""
    settings, spec = plan.methods.eviction, plan.model_spec
    longest = max(window or 0 for window in spec.windows) if spec else 0
    if settings and pages_for(longest) > max(1, pages_for(settings.recent)):
        raise AccelError(
            f"in SGLang, eviction must keep the {longest} tokens that this model's sliding-window "
            f"layers read; give --accel-recent {longest} or more"
        )


def _arguments(plan: Plan, given: Any) -> Arguments:
    _check_windows(plan)
    needed: Arguments = {}
    if plan.methods.draft or plan.algorithm:
        # A request evicts at exact lengths, which the host knows only after a verify pass.
        needed["disable_overlap_schedule"] = True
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
            Hook("managers.scheduler:Scheduler.run_batch", AROUND, f"{_OURS}.run_batch"),
            Hook(_RELEASE, AROUND, f"{_OURS}.release"),
            Hook(
                "mem_cache.base_prefix_cache:BasePrefixCache.free_kv_row",
                BEFORE,
                f"{_OURS}.skip_gap",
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
