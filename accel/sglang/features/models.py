"""What some families need besides the pool."""

from accel.sglang.features.base import AROUND, BEFORE, REPLACE, STEP, Feature, Hook
from accel.sglang.features.targets import CPU_PADDING, RUNNER_PARTS
from accel.sglang.plan import Plan


def _positions(family: str, name: str) -> Feature:
    def is_needed(plan: Plan) -> bool:
        kind = plan.model_spec.model_type if plan.model_spec else ""
        return plan.has_own_pool and kind.startswith(f"{name.lower()}_")

    target = f"models.{name.lower()}_mm:{name}ForConditionalGeneration.forward"
    hook = Hook(target, BEFORE, "families:count_from_zero")
    return Feature(f"{family}'s positions", is_needed, (hook,))


FEATURES = (
    Feature(
        "sliding windows and learned sinks",
        lambda plan: plan.has_own_pool and plan.has_windows,
        (
            Hook(
                "arg_groups.model_hook:handle_model_specific_adjustments",
                STEP,
                "families:pass_allow_lists",
                in_launcher=True,
            ),
        ),
    ),
    Feature(
        "windows that SGLang's model leaves out",
        lambda plan: plan.has_own_pool and plan.has_windows and plan.model_spec,
        # Our windows are transformers', and the pool checks them against SGLang's split.
        (
            Hook(
                f"{RUNNER_PARTS}.layer_setup:check_layer_types_hybrid_swa_split",
                REPLACE,
                "cpu.fallbacks:nothing",
            ),
        ),
    ),
    _positions("Gemma 3", "Gemma3"),
    _positions("Gemma 3n", "Gemma3n"),
    _positions("Gemma 4", "Gemma4"),
    Feature(
        "any family on a CPU",
        lambda plan: plan.is_cpu,
        (
            Hook(CPU_PADDING, AROUND, "families:adjust_for_cpu"),
            Hook("layers.logits_processor:fused_softcap", REPLACE, "families:cap_logits"),
        ),
    ),
)
