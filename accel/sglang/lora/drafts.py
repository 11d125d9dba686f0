"""LoRA beside our drafts."""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view

from accel.sglang import NAME


def allow(original: Callable[[Any], None], server_args: Any) -> None:
    """A hook. SGLang lists the algorithms whose blocks its adapters can follow."""
    if resolving_view(server_args).speculative_algorithm != NAME.upper():
        original(server_args)
