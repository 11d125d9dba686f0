"""Make language models decode faster in less memory, and measure what that costs."""

import importlib
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

from accel.errors import AccelError, AccelWarning
from accel.utils.shadowing import check_packages
from accel.version import __version__ as __version__

if TYPE_CHECKING:
    from accel.api import (
        DocumentCache,
        DocumentMemory,
        Stats,
        compress,
        export,
        load,
        load_cache,
        new_cache,
        stats,
    )

__all__ = [
    "AccelError",
    "AccelWarning",
    "DocumentCache",
    "DocumentMemory",
    "Stats",
    "compress",
    "export",
    "load",
    "load_cache",
    "new_cache",
    "stats",
]

check_packages()
# `from_pretrained` opens packed checkpoints, whether transformers is imported before or after us.
register_post_import_hook(
    lambda module: importlib.import_module("accel.hf.quantizer"), "transformers.quantizers.auto"
)


def __getattr__(name: str) -> Any:
    """Imports the API on first use, so that `accel --help` need not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'accel' has no attribute '{name}'")
    return getattr(importlib.import_module("accel.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
