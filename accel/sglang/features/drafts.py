"""Our own speculative algorithm, for `--draft` and `--learn`."""

from typing import Any

from accel.errors import AccelError
from accel.sglang import NAME
from accel.sglang.drafts import capturing
from accel.sglang.features.base import AFTER, BEFORE, REPLACE, Arguments, Feature, Hook
from accel.sglang.features.targets import RUNNER
from accel.sglang.plan import Plan
from kvcache.quantization.codecs import MAX_DECODE_TOKENS

# On a GPU, all of a round's blocks are padded to one width, and each width has its own graphs.
GPU_BLOCK_TOKENS = 8
_RESERVE = Hook(
    "mem_cache.kv_cache_configurator:KVCacheConfigurator._profile_available_bytes",
    AFTER,
    "drafts.reserving:reserve",
    lambda plan: plan,
)


def _arguments(plan: Plan, given: Any) -> Arguments:
    width = given.speculative_num_draft_tokens
    if width is None:
        width = MAX_DECODE_TOKENS if plan.is_cpu else GPU_BLOCK_TOKENS
    if not 2 <= width <= MAX_DECODE_TOKENS:
        raise AccelError(
            f"--speculative-num-draft-tokens must be from 2 to {MAX_DECODE_TOKENS}, not {width}"
        )
    if given.enable_mixed_chunk:
        raise AccelError("drafting does not go with --enable-mixed-chunk")
    return {
        "speculative_algorithm": NAME.upper(),
        "speculative_num_draft_tokens": width,
        "speculative_num_steps": 1,
        "speculative_eagle_topk": 1,
    }


FEATURES = (
    Feature(
        "drafts",
        lambda plan: plan.methods.draft,
        (Hook("sampling.sampling_params_pool:_any_row_with_seed", REPLACE, "worker:has_seeds"),),
        _arguments,
    ),
    Feature(
        "drafts in CUDA graphs",
        lambda plan: plan.methods.draft and not plan.is_cpu,
        (
            Hook(f"{RUNNER}._decode_draft_token_counts", AFTER, "drafts.widths:with_narrow_widths"),
            Hook(
                "model_executor.runner.base_cuda_graph_runner:get_batch_sizes_to_capture",
                AFTER,
                "drafts.widths:drafting_sizes",
                lambda plan: plan,
            ),
        ),
    ),
    Feature(
        "block drafters",
        lambda plan: plan.aux_layers,
        (
            Hook(
                f"{RUNNER}.init_attention_backends",
                BEFORE,
                "drafts.capturing:capture",
                lambda plan: plan.aux_layers,
            ),
            _RESERVE,
        ),
        capturing.check,
    ),
    Feature(
        "draft models and a model's own drafts",
        lambda plan: plan.draft_model or plan.self_drafting,
        (_RESERVE,),
        # They must read the latest token, which the host would know a step too late.
        lambda plan, given: {} if plan.is_cpu else {"disable_overlap_schedule": True},
    ),
)
