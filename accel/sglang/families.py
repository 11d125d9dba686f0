"""Hooks that let more of SGLang's models run on our back end and on the CPU platform."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution

from accel.sglang import NAME
from accel.sglang.plan import Plan

_BACKEND_FLAGS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")


def pass_allow_lists(server_args: Any, previous: Callable[[Any], None]) -> None:
    """SGLang lists the back ends that have windows and sinks. Ours passes as its Triton one."""
    if not ((plan := Plan.inherited()) and plan.has_own_pool and plan.has_windows):
        previous(server_args)
        return
    own = {name: getattr(resolving_view(server_args), name) for name in _BACKEND_FLAGS}
    declare_resolution(server_args, NAME, **dict.fromkeys(_BACKEND_FLAGS, "triton"))
    previous(server_args)
    declare_resolution(server_args, NAME, **own)


def adjust_for_cpu(original: Callable[..., Any], config: Any, loading: Any, ranks: int) -> Any:
    """SGLang pads the MLP for its AMX kernels, which only some of its models can load.

    So only one that the ranks cannot share out is padded.
    """
    # gpt-oss makes its biases and its router in this dtype, and not in the server's.
    config.hf_config.dtype = config.hf_text_config.dtype = config.dtype
    sizes = (x for name, x in vars(config.hf_text_config).items() if "intermediate_size" in name)
    is_uneven = any(isinstance(size, int) and size % ranks for size in sizes)
    return original(config, loading, ranks) if is_uneven else config


def cap_logits(logits: torch.Tensor, cap: float) -> torch.Tensor:
    """Gemma's soft cap on `[tokens, vocabulary]`, in place. SGLang's is a Triton kernel."""
    return logits.div_(cap).tanh_().mul_(cap)


def count_from_zero(
    model: Any, input_ids: torch.Tensor, positions: torch.Tensor, *args: Any, **kwargs: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Gemma's wrappers add 1 to `positions` `[tokens]`, so keys would miss their means."""
    return (model, input_ids, positions - 1, *args), kwargs
