"""SGLang's CUDA graphs over our pool. The public functions are hooks.

A decode graph holds our kernels too. A prefill graph breaks at each attention layer, so our
launches, which depend on the lengths, run eagerly on the unpadded tokens.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.model_executor.cuda_graph_config import Backend
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode
from sglang.srt.model_executor.model_runner_components.cuda_graph_setup import GraphCapture
from sglang.srt.runtime_context import get_exec

from accel.errors import warn
from accel.sglang import scoring
from accel.sglang.modules import body_of
from quant.kernels import backends

logger = logging.getLogger(__name__)
_body_of = functools.cache(body_of)


def capture_decode(original: Callable[..., Any], *, model_runner: Any, **kwargs: Any) -> Any:
    """The reference kernels read lengths on the host. Falling back to them was announced."""
    if _is_broken(model_runner):
        return GraphCapture(runner=None, memory_phase="decode", memory_usage_gb=0, capture_time=0)
    return original(model_runner=model_runner, **kwargs)


def capture_prefill(
    original: Callable[..., Any], *, model_runner: Any, eager_runner: Any, **kwargs: Any
) -> Any:
    kind = get_exec().graph.cuda_graph_config.prefill.backend
    holds_attention = kind not in (Backend.BREAKABLE, Backend.DISABLED)
    if model_runner.is_draft_worker or not (holds_attention or _is_broken(model_runner)):
        return original(model_runner=model_runner, eager_runner=eager_runner, **kwargs)
    if holds_attention:
        warn(
            f"prefills run without graphs: accel's pool cannot be captured in {kind} ones; "
            "use --cuda-graph-backend-prefill breakable"
        )
    return GraphCapture(
        runner=eager_runner, memory_phase="prefill", memory_usage_gb=0, capture_time=0
    )


def replay_unless_scoring(original: Callable[..., bool], runner: Any, forward_batch: Any) -> bool:
    """A graph would take the place of the steps in which a prompt is scored."""
    target = runner.model_runner
    if target.is_draft_worker or not scoring.is_in_steps(*_body_of(target.model)):
        return original(runner, forward_batch)
    _announce_scoring()
    return False


def keep_hidden_states(runner: Any) -> None:
    """SGLang captures them for its own algorithms alone, and would run our prefills eagerly."""
    runner.capture_hidden_mode = CaptureHiddenMode.FULL


def _is_broken(model_runner: Any) -> bool:
    return bool(backends.broken_reason(next(model_runner.model.parameters()).device))


@functools.cache
def _announce_scoring() -> None:
    logger.info("accel: prompts with log-probabilities are scored in steps, without graphs")
