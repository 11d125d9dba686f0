"""Make language models decode faster in less memory, and measure what that costs."""

import importlib
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

from accel.errors import AccelError, AccelWarning
from accel.utils.shadowing import check_packages

if TYPE_CHECKING:
    from accel.compression.pipeline import compress
    from accel.hf.loading import load
    from accel.hf.model import Stats, new_cache, stats

__version__ = "0.1.0"
__all__ = ["AccelError", "AccelWarning", "Stats", "compress", "load", "new_cache", "stats"]

# Imported on first use, so that `accel --help` need not wait for torch.
_HOMES = {
    "compress": "accel.compression.pipeline",
    "load": "accel.hf.loading",
    "new_cache": "accel.hf.model",
    "stats": "accel.hf.model",
    "Stats": "accel.hf.model",
}

check_packages()
# `from_pretrained` opens packed checkpoints, whether transformers is imported before or after us.
register_post_import_hook(
    lambda module: importlib.import_module("accel.hf.quantizer"), "transformers.quantizers.auto"
)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'accel' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
