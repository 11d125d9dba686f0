"""Our pool of pages, in place of SGLang's."""

from typing import Any

from accel.errors import AccelError
from accel.sglang import NAME
from accel.sglang.features.base import AFTER, AROUND, REPLACE, Arguments, Feature, Hook
from accel.sglang.features.targets import CONFIGURATOR, UPDATER
from accel.sglang.plan import Plan
from kvcache.quantization.codecs import PAGE_TOKENS

# The server arguments that our pool depends on.
_NEEDED = {
    "attention_backend": NAME,
    "prefill_attention_backend": NAME,
    "decode_attention_backend": NAME,
    "page_size": PAGE_TOKENS,
}


def check_arguments(arguments: Any, culprit: str) -> None:
    for name, value in _NEEDED.items():
        if (found := getattr(arguments, name)) not in (None, value):
            flag = "--" + name.replace("_", "-")
            raise AccelError(f"accel's pool needs {flag} {value}, and {culprit} {found}")


def _arguments(plan: Plan, given: Any) -> Arguments:
    check_arguments(given, "the flags ask for")
    return {"attention_backend": NAME, "page_size": PAGE_TOKENS}


FEATURES = (
    Feature(
        "accel's KV pool",
        lambda plan: plan.has_own_pool,
        (
            Hook(f"{CONFIGURATOR}._resolve_memory_pool_config", REPLACE, "host:Host.size_pool"),
            Hook(f"{CONFIGURATOR}._build_mha_kv_pool", AROUND, "host:Host.build_pool"),
            Hook(
                "layers.attention.fused_set_kv_buffer:enable_fused_set_kv_buffer",
                REPLACE,
                "cpu.fallbacks:nothing",
            ),
            Hook("managers.utils:get_request_length_limits", AFTER, "sizing:limit_prompts"),
            Hook("managers.req:Req._compute_max_prefix_len", AFTER, "host:Host.limit_prefix"),
            Hook(
                "managers.tp_worker:TpModelWorker.forward_batch_generation", AROUND, "host:Host.run"
            ),
            Hook("mem_cache.common:checkpoint_kv_cache", AROUND, "host:Host.keep_private"),
            Hook("managers.scheduler:Scheduler.flush_cache", AFTER, "host:Host.after_flush"),
            Hook(f"{UPDATER}.record_weight_version_after_update", AFTER, "host:Host.after_update"),
            Hook(f"{UPDATER}.end_weight_update", AFTER, "host:Host.after_update"),
        ),
        _arguments,
    ),
    Feature(
        "sliding windows",
        lambda plan: plan.has_own_pool and plan.has_windows,
        (Hook(f"{CONFIGURATOR}._build_hybrid_swa_kv_pool", AROUND, "host:Host.build_pool"),),
    ),
)
