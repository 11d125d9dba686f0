"""SGLang's own speculative algorithms."""

from typing import Any

from accel.errors import AccelError
from accel.sglang.features.base import AROUND, REPLACE, Arguments, Feature, Hook
from accel.sglang.plan import Plan


def _refuse(plan: Plan, given: Any) -> Arguments:
    raise AccelError("accel does not go with SGLang's own speculative algorithms, but has --draft")


FEATURES = (
    Feature("SGLang's own speculation", lambda plan: plan.algorithm and plan.settings, (), _refuse),
    Feature(
        "DFLASH on a CPU",
        lambda plan: plan.is_cpu and not plan.settings,
        (
            Hook(
                "mem_cache.memory_pool:MHATokenToKVPool._init_kv_copy_and_warmup",
                REPLACE,
                "cpu.fallbacks:copy_in_torch",
            ),
            Hook(
                "speculative.dflash_worker_v2:DFlashWorkerV2.forward_batch_generation",
                AROUND,
                "cpu.fallbacks:without_streams",
            ),
        ),
    ),
)
