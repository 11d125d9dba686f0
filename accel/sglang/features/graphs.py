"""CUDA graphs over our pool."""

from typing import Any

import torch

from accel.sglang.features.base import AROUND, BEFORE, Arguments, Feature, Hook
from accel.sglang.features.targets import RUNNER_PARTS
from accel.sglang.plan import Plan
from quant.kernels import backends

_SETUP = f"{RUNNER_PARTS}.cuda_graph_setup"
_PREFILL = "model_executor.runner.prefill_cuda_graph_runner:PrefillCudaGraphRunner"


def _arguments(plan: Plan, given: Any) -> Arguments:
    # The reference kernels read lengths on the host.
    if backends.backend_on(torch.device("cpu" if plan.is_cpu else "cuda")) != backends.TRITON:
        return {"disable_prefill_cuda_graph": True, "disable_decode_cuda_graph": True}
    return {}


FEATURES = (
    Feature(
        "CUDA graphs",
        lambda plan: plan.has_own_pool,
        (Hook(f"{_SETUP}:capture_decode_graph", AROUND, "graphs:capture_decode"),),
        _arguments,
        if_dropped="decoding runs without CUDA graphs",
        fallback={"disable_decode_cuda_graph": True},
    ),
    Feature(
        "prefill graphs",
        lambda plan: plan.has_own_pool and not plan.is_cpu,
        (
            Hook(f"{_SETUP}:capture_prefill_graph", AROUND, "graphs:capture_prefill"),
            Hook(f"{_PREFILL}.can_run_graph", AROUND, "graphs:replay_unless_scoring"),
        ),
        if_dropped="prefills run without CUDA graphs",
        fallback={"disable_prefill_cuda_graph": True},
    ),
    Feature(
        "aux hidden states from prefill graphs",
        lambda plan: plan.captures_hidden and not plan.is_cpu,
        (Hook(f"{_PREFILL}.capture", BEFORE, "graphs:keep_hidden_states"),),
        if_dropped="prefills run without CUDA graphs",
        fallback={"disable_prefill_cuda_graph": True},
    ),
)
