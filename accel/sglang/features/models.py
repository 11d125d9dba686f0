"""What some families need besides the pool."""

from accel.sglang.features.base import AROUND, STEP, Feature, Hook
from accel.sglang.features.targets import CPU_PADDING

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
        "any family on a CPU",
        lambda plan: plan.is_cpu,
        (Hook(CPU_PADDING, AROUND, "families:adjust_for_cpu"),),
    ),
)
