"""SGLang's CUDA graphs over our pool."""

from collections.abc import Callable
from typing import Any

from sglang.srt.model_executor.model_runner_components.cuda_graph_setup import GraphCapture

from quant.kernels import backends


def capture_unless_broken(original: Callable[..., Any], *, model_runner: Any, **kwargs: Any) -> Any:
    """A hook. Skip graph capture with the reference kernels, which read lengths on the host."""
    if backends.broken_reason(next(model_runner.model.parameters()).device):
        return GraphCapture(runner=None, memory_phase="decode", memory_usage_gb=0, capture_time=0)
    return original(model_runner=model_runner, **kwargs)
