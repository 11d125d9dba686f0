"""SGLang's LoRA adapters."""

from typing import Any

from accel.errors import AccelError
from accel.sglang.features.base import Arguments, Feature
from accel.sglang.plan import Plan


def _refuse(plan: Plan, given: Any) -> Arguments:
    raise AccelError("accel does not go with LoRA")


FEATURES = (Feature("LoRA", lambda plan: plan.has_lora and plan.settings, (), _refuse),)
