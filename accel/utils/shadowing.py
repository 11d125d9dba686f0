"""Our packages have common names, so a user's own `quant.py` can be imported in their place."""

import importlib.util
import sys
from pathlib import Path

from accel.errors import warn


def check_packages() -> None:
    for name in ("quant", "kvcache", "drafters"):
        if path := _shadow(name):
            raise ImportError(f"{path} hides accel's own '{name}' package; rename it")
    if path := _shadow("bench"):
        warn(f"{path} hides accel's own 'bench' package, which only accel-bench needs")


def _shadow(name: str) -> Path | None:
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
    else:
        origin = getattr(importlib.util.find_spec(name), "origin", None)
    if origin is None:
        return None
    path = Path(origin).resolve()
    # Another checkout of accel does not count as shadowing.
    is_ours = path.name == "__init__.py" and (path.parents[1] / "accel" / "errors.py").exists()
    return None if is_ours else path
