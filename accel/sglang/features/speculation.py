"""SGLang's own speculative algorithms: DFLASH, and chains of EAGLE, EAGLE-3 and MTP."""

from typing import Any

from accel.sglang.features.base import AFTER, AROUND, BEFORE, REPLACE, Arguments, Feature, Hook
from accel.sglang.features.targets import CONFIGURATOR
from accel.sglang.plan import Plan

_DFLASH = "speculative.dflash_worker_v2:DFlashWorkerV2"
_EAGLE = "speculative.eagle_worker_v2:EagleDraftWorker"
_EAGLE_STEPS = "speculative.eagle_worker_common"


def _arguments(plan: Plan, given: Any) -> Arguments:
    # Imported late, since it reads the drafter's config through SGLang.
    from accel.sglang.speculation import arguments

    return arguments.resolve(plan, given)


def _is_dflash(plan: Plan) -> bool:
    return plan.algorithm == "DFLASH"


def _is_eagle(plan: Plan) -> bool:
    return plan.algorithm in ("EAGLE", "EAGLE3", "NEXTN")


def _is_tiled(plan: Plan) -> bool:
    return bool(plan.is_cpu and plan.settings)


FEATURES = (
    Feature("SGLang's own speculation", lambda plan: plan.algorithm, (), _arguments),
    Feature(
        "the KV of SGLang's drafters",
        lambda plan: plan.algorithm and plan.has_own_pool,
        (Hook(f"{CONFIGURATOR}.configure", AFTER, "speculation.draft_pool:report"),),
    ),
    Feature(
        "SGLang's speculation on a CPU",
        lambda plan: plan.algorithm and plan.is_cpu,
        (
            Hook(
                "mem_cache.memory_pool:MHATokenToKVPool._init_kv_copy_and_warmup",
                REPLACE,
                "cpu.fallbacks:copy_in_torch",
            ),
            Hook("sampling.sampling_params_pool:_any_row_with_seed", REPLACE, "worker:has_seeds"),
            Hook(
                "speculative.spec_sampling_mask:validate_spec_sampling_mask_request",
                REPLACE,
                "cpu.chains:refuse_masks",
            ),
        ),
    ),
    Feature(
        "DFLASH on a CPU",
        lambda plan: _is_dflash(plan) and plan.is_cpu,
        (
            Hook(
                "arg_groups.speculative_hook:_handle_dflash",
                AROUND,
                "speculation.arguments:on_our_platform",
                in_launcher=True,
            ),
            Hook(f"{_DFLASH}.forward_batch_generation", AROUND, "cpu.fallbacks:without_streams"),
            Hook(f"{_DFLASH}._accept_block", BEFORE, "cpu.chains:sample_block"),
            Hook(f"{_DFLASH}._validate_phase1_sampling_support", REPLACE, "cpu.fallbacks:nothing"),
        ),
    ),
    Feature(
        "EAGLE and MTP on a CPU",
        lambda plan: _is_eagle(plan) and plan.is_cpu,
        (
            Hook(
                "speculative.draft_utils:DraftBackendFactory._create_backend",
                BEFORE,
                "cpu.blocks_backend:offer_to_eagle",
            ),
            Hook(
                f"{_EAGLE_STEPS}:assign_draft_cache_locs_contiguous_func",
                REPLACE,
                "cpu.chains:fill_slots",
            ),
            Hook(f"{_EAGLE_STEPS}:fill_bonus_tokens_func", REPLACE, "cpu.chains:fill_latest"),
            Hook(
                "speculative.eagle_utils:build_tree_kernel_efficient", REPLACE, "cpu.chains:lay_out"
            ),
            # Many models wait for a GPU once they have taken the target's embedding.
            Hook(f"{_EAGLE_STEPS}:torch.cuda.synchronize", REPLACE, "cpu.fallbacks:nothing"),
            Hook("speculative.eagle_utils:eagle_sample", REPLACE, "cpu.chains:accept_chain"),
        ),
    ),
    Feature(
        "DFLASH with a tiled or packed head",
        lambda plan: _is_dflash(plan) and (_is_tiled(plan) or plan.is_packed),
        (
            Hook(
                f"{_DFLASH}._greedy_sample_from_quantized_head",
                REPLACE,
                "speculation.weights:top_tokens",
            ),
        ),
    ),
    Feature(
        "EAGLE and MTP with a tiled or packed head",
        lambda plan: _is_eagle(plan) and (_is_tiled(plan) or plan.is_packed),
        (Hook(f"{_EAGLE}.init_lm_head", AROUND, "speculation.weights:share_tables"),),
    ),
    Feature(
        "DFLASH on accel's CPU kernels",
        lambda plan: _is_dflash(plan) and _is_tiled(plan),
        (Hook(f"{_DFLASH}.__init__", AFTER, "speculation.weights:tile_dflash"),),
    ),
    Feature(
        "EAGLE and MTP on accel's CPU kernels",
        lambda plan: _is_eagle(plan) and _is_tiled(plan),
        (Hook(f"{_EAGLE}.init_lm_head", AFTER, "speculation.weights:tile_eagle"),),
    ),
)
