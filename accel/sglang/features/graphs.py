"""CUDA graphs over our pool."""

from typing import Any

import torch

from accel.sglang.features.base import AROUND, Arguments, Feature, Hook
from accel.sglang.features.targets import RUNNER_PARTS
from accel.sglang.plan import Plan
from quant.kernels import backends


def _arguments(plan: Plan, given: Any) -> Arguments:
    # Prefill launches depend on the lengths, and the reference kernels read them on the host.
    needed = {"disable_prefill_cuda_graph": True}
    if backends.backend_on(torch.device("cpu" if plan.is_cpu else "cuda")) != backends.TRITON:
        needed["disable_decode_cuda_graph"] = True
    return needed


FEATURES = (
    Feature(
        "CUDA graphs",
        lambda plan: plan.has_own_pool,
        (
            Hook(
                f"{RUNNER_PARTS}.cuda_graph_setup:capture_decode_graph",
                AROUND,
                "graphs:capture_unless_broken",
            ),
        ),
        _arguments,
    ),
)
