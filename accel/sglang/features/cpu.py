"""The portable CPU platform, and the model's weights on our kernels."""

import os
from typing import Any

from accel.errors import AccelError
from accel.sglang.features.base import AFTER, AROUND, BEFORE, REPLACE, Arguments, Feature, Hook
from accel.sglang.features.targets import CPU_PADDING, RUNNER, RUNNER_PARTS, UNQUANTIZED, UPDATER
from accel.sglang.plan import Plan

_EXPORTER = f"{RUNNER_PARTS}.weight_exporter:WeightExporter"
_NEED_DENSE_WEIGHTS = (
    f"{RUNNER}.check_weights",
    f"{_EXPORTER}.get_weights_by_name",
    f"{_EXPORTER}.save_sharded_model",
    f"{_EXPORTER}.save_remote_model",
    f"{_EXPORTER}.send_weights_to_remote_instance",
    f"{UPDATER}.update_weights_from_ipc",
)
# About 75 microseconds on Zen 5: longer than the gap between two layers' calls, and shorter than
# sampling. SmolLM2-135M decodes a tenth faster on two cores than with the default of 300,000.
_SPINS = 3000


def environment() -> dict[str, str]:
    """Lets OpenMP's workers sleep between steps, unless the user has set their policy.

    The detokenizer and the HTTP server then get a free core while the scheduler prepares the next
    step. If every core looks busy, they take the scheduler's.
    """
    return {} if "OMP_WAIT_POLICY" in os.environ else {"GOMP_SPINCOUNT": str(_SPINS)}


def _platform_arguments(plan: Plan, given: Any) -> Arguments:
    if given.enable_torch_compile:
        raise AccelError("accel's CPU platform does not go with --enable-torch-compile")
    return {}


FEATURES = (
    Feature(
        "the CPU platform",
        lambda plan: plan.is_cpu,
        (
            Hook(
                "distributed.bootstrap:_bind_threads_if_cpu", REPLACE, "cpu.fallbacks:share_threads"
            ),
            Hook("distributed.bootstrap:_init_cpu_threads_env", REPLACE, "cpu.fallbacks:nothing"),
            Hook("mem_cache.allocation:get_last_loc", REPLACE, "cpu.fallbacks:last_slots"),
            Hook(
                "mem_cache.allocation:assign_req_to_token_pool_func",
                REPLACE,
                "cpu.fallbacks:assign",
            ),
            Hook("layers.sampler:multinomial_with_seed", REPLACE, "cpu.fallbacks:draw_seeded"),
            Hook(f"{RUNNER}.load_model", BEFORE, "cpu.fallbacks:never_compile"),
        ),
        _platform_arguments,
    ),
    Feature(
        "accel's CPU kernels",
        lambda plan: plan.is_cpu and plan.settings,
        (
            *(
                Hook(
                    f"{UNQUANTIZED}{kind}Method.create_weights",
                    BEFORE,
                    "cpu.weights:create_narrow",
                    lambda plan: plan.weight_dtype,
                )
                for kind in ("Linear", "Embedding")
            ),
            Hook(f"{RUNNER}.load_model", AFTER, "host:Host.adopt_weights"),
            *(Hook(name, AROUND, "host:Host.with_dense_weights") for name in _NEED_DENSE_WEIGHTS),
        ),
        lambda plan, given: {"dtype": "float32"},
    ),
    Feature(
        "fast sampling on a CPU",
        lambda plan: plan.is_cpu and plan.settings,
        (
            Hook(
                "layers.sampler:top_k_top_p_min_p_sampling_from_probs_torch",
                AROUND,
                "cpu.fallbacks:draw_from_head",
            ),
        ),
        if_dropped="top-k and top-p sort the whole vocabulary, which is slower",
    ),
    Feature(
        "unpadded heads on a CPU",
        lambda plan: plan.is_cpu and not plan.is_packed,
        (Hook(CPU_PADDING, AFTER, "cpu.fallbacks:restore_heads"),),
    ),
)
