"""Models with recurrent layers, and those with MLA."""

from collections.abc import Callable
from typing import Any

from accel.errors import AccelError, warn
from accel.sglang.features.base import AFTER, AROUND, BEFORE, REPLACE, Arguments, Feature, Hook
from accel.sglang.features.targets import CONFIGURATOR
from accel.sglang.plan import Plan

# How the model types start whose recurrent layers `recurrent.mixers` has.
_KNOWN_MIXERS = ("qwen3_5", "qwen3_next", "nemotron_h", "granitemoehybrid", "falcon_h1", "lfm2")
# SGLang's own limit when it speculates. It reserves states for each request's drafted tokens.
_DRAFTING_REQUESTS = 48
_GPU_ONLY = ("enable_linear_replayssm", "enable_linear_replayssm_spec", "enable_mis")

_WRAPPER = "layers.attention.attention_registry:attn_backend_wrapper"
_DEEPSEEK = "models.deepseek_common"
_MLA = "models.deepseek_v2:DeepseekV2AttentionMLA"
_CHOOSE_FORM = Hook(
    f"{_DEEPSEEK}.attention_backend_handler:AttentionBackendRegistry.get_handler",
    AFTER,
    "latent:handler_for",
)


def _has_state(plan: Plan) -> bool:
    return bool(plan.model_spec and plan.model_spec.state_bytes)


def _is_latent(plan: Plan) -> bool:
    return bool(plan.model_spec and any(layer.is_latent for layer in plan.model_spec.layers))


def _kind(plan: Plan) -> str:
    return plan.model_spec.model_type if plan.model_spec else ""


def _may_be(prefix: str) -> Callable[[Plan], bool]:
    """On a CPU. Without accel's options the model is not probed, and may be of any family."""
    return lambda plan: plan.is_cpu and (not plan.settings or _kind(plan).startswith(prefix))


def _check_cpu(plan: Plan, given: Any) -> Arguments:
    for name in _GPU_ONLY if _has_state(plan) else ():
        if getattr(given, name):
            flag = "--" + name.replace("_", "-")
            raise AccelError(f"on a CPU, recurrent layers do not go with {flag}")
    if plan.probed and _kind(plan).startswith("nemotron_h"):
        # Imported late: it loads transformers' models.
        from accel.sglang import reference

        if (anatomy := reference.anatomy(*plan.probed)) and anatomy.experts:
            raise AccelError("SGLang runs Nemotron-H's experts only on a GPU")
    return {}


def _beside_states(plan: Plan, given: Any) -> Arguments:
    if not _kind(plan).startswith(_KNOWN_MIXERS):
        raise AccelError(f"accel's pool does not go with the recurrent layers of {_kind(plan)}")
    if plan.methods.eviction:
        raise AccelError("in SGLang, evict does not go with recurrent layers")
    if given.disable_radix_cache:
        return {}
    if _kind(plan).startswith("lfm2"):
        warn("the radix cache is off: SGLang can reuse LFM2's states only with pages of one token")
        return {"disable_radix_cache": True}
    conflicts = {
        "--mamba-radix-cache-strategy no_buffer": given.mamba_radix_cache_strategy == "no_buffer",
        f"--linear-attn-backend {given.linear_attn_backend}": given.linear_attn_backend != "triton",
    }
    if flags := [flag for flag, is_given in conflicts.items() if is_given]:
        raise AccelError(
            f"with {flags[0]}, the radix cache needs pages of one token, and accel's hold more; "
            "leave it out, or add --disable-radix-cache"
        )
    return {}


def _check_latent(plan: Plan, given: Any) -> Arguments:
    if plan.has_windows:
        raise AccelError("accel's pool does not go with MLA in a model with sliding windows")
    return {}


def _convolution(module: str, name: str) -> Feature:
    return Feature(
        f"the convolutions of {module}",
        lambda plan: (
            _kind(plan).startswith(module) and plan.has_own_pool if plan.settings else plan.is_cpu
        ),
        (Hook(f"models.{module}:{name}.forward", AROUND, "recurrent.backend:convolve"),),
    )


_ON_CPU = (
    Feature(
        "recurrent layers on a CPU",
        lambda plan: plan.is_cpu and (_has_state(plan) or not plan.settings),
        (
            Hook(_WRAPPER, AROUND, "cpu.states:wrap"),
            Hook(
                "arg_groups.mamba_hook:_platform_supports_mamba_cache_extra_buffer",
                REPLACE,
                "cpu.states:has_checkpoints",
                in_launcher=True,
            ),
            Hook("managers.schedule_batch:torch.Tensor.pin_memory", REPLACE, "cpu.states:unpinned"),
            Hook(f"{CONFIGURATOR}.configure", BEFORE, "cpu.states:keep_no_draft_states"),
            Hook("configs.mamba_utils:mamba2_state_dtype", AFTER, "cpu.states:widen_windows"),
        ),
        _check_cpu,
    ),
    Feature(
        "Qwen3.5 on a CPU",
        _may_be("qwen3_5"),
        (
            Hook(
                "models.qwen3_5:fused_qkvzba_split_reshape_cat_contiguous",
                REPLACE,
                "cpu.gates:split_projections",
            ),
            Hook("models.qwen3_5:fused_sigmoid_mul", REPLACE, "cpu.gates:gate_attention"),
        ),
    ),
    Feature(
        "Qwen3-Next on a CPU",
        _may_be("qwen3_next"),
        (
            Hook(
                "models.qwen3_next:fused_qkvzba_split_reshape_cat",
                REPLACE,
                "cpu.gates:split_grouped_projections",
            ),
            Hook("models.qwen3_next:FusedRMSNormGated.forward", REPLACE, "cpu.gates:gate_norm"),
        ),
    ),
    Feature(
        "Qwen's shared expert on a CPU",
        _may_be("qwen"),
        (
            Hook(
                "models.qwen2_moe:fused_gate_sigmoid_mul_add",
                REPLACE,
                "cpu.gates:add_shared_expert",
            ),
        ),
    ),
    Feature("stock MLA on a CPU", lambda plan: plan.is_cpu and not plan.settings, (_CHOOSE_FORM,)),
    Feature(
        "MLA on accel's CPU kernels",
        lambda plan: plan.is_cpu and _is_latent(plan),
        (
            Hook(
                f"{_DEEPSEEK}.deepseek_weight_loader:DeepseekV2WeightLoaderMixin.post_load_weights",
                AFTER,
                "latent:widen_absorbed",
            ),
        ),
    ),
)

FEATURES = (
    *_ON_CPU,
    _convolution("lfm2", "Lfm2ShortConv"),
    _convolution("lfm2_moe", "Lfm2MoeShortConv"),
    Feature(
        "recurrent layers",
        lambda plan: plan.has_own_pool and _has_state(plan),
        (
            Hook(f"{CONFIGURATOR}._build_hybrid_linear_kv_pool", AROUND, "host:Host.build_pool"),
            Hook(
                f"{CONFIGURATOR}._handle_max_mamba_cache",
                AROUND,
                "recurrent.states:reserve",
                lambda plan: plan,
            ),
            Hook(_WRAPPER, AROUND, "recurrent.states:pass_allow_list"),
        ),
        _beside_states,
    ),
    Feature(
        "drafts with recurrent layers",
        lambda plan: plan.methods.draft and _has_state(plan),
        arguments=lambda plan, given: {
            "max_running_requests": given.max_running_requests or _DRAFTING_REQUESTS
        },
    ),
    Feature(
        "MLA",
        lambda plan: plan.has_own_pool and _is_latent(plan),
        (
            _CHOOSE_FORM,
            Hook(f"{CONFIGURATOR}._build_mla_kv_pool", AROUND, "host:Host.build_pool"),
            Hook(
                f"{CONFIGURATOR}._resolve_memory_pool_config",
                BEFORE,
                "latent:order_as_transformers",
                lambda plan: plan,
            ),
            Hook(f"{_MLA}._set_mla_kv_buffer", AROUND, "latent:write"),
            Hook(f"{_MLA}.forward_normal_core", AROUND, "latent:attend_expanded"),
        ),
        _check_latent,
    ),
)
