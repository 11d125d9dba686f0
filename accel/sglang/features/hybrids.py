"""Models with recurrent layers, and those with MLA."""

from typing import Any

from accel.errors import AccelError
from accel.sglang.features.base import Arguments, Feature
from accel.sglang.plan import Plan


def _has_state(plan: Plan) -> bool:
    return bool(plan.model_spec and plan.model_spec.state_bytes)


def _is_latent(plan: Plan) -> bool:
    return bool(plan.model_spec and any(layer.is_latent for layer in plan.model_spec.layers))


def _refuse(plan: Plan, given: Any) -> Arguments:
    raise AccelError("accel does not serve models with recurrent layers or MLA")


FEATURES = (
    Feature("recurrent layers", _has_state, (), _refuse),
    Feature("MLA", _is_latent, (), _refuse),
)
