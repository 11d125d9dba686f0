"""Every hook into SGLang, by feature. Its private names are patched nowhere else.

These modules import neither SGLang nor the hooks' functions.
"""

from accel.sglang.features import (
    cpu,
    documents,
    drafts,
    eviction,
    graphs,
    hybrids,
    lora,
    models,
    packed,
    pool,
    server,
    speculation,
)
from accel.sglang.features.base import Feature
from accel.sglang.plan import Plan

# In order: a later hook wraps an earlier one, and a later argument replaces an earlier one.
_MODULES = (
    server,
    cpu,
    packed,
    pool,
    models,
    hybrids,
    eviction,
    documents,
    lora,
    drafts,
    speculation,
    graphs,
)
FEATURES: tuple[Feature, ...] = tuple(f for module in _MODULES for f in module.FEATURES)


def needed_by(plan: Plan) -> list[Feature]:
    return [feature for feature in FEATURES if feature.is_needed(plan)]
