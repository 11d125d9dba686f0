"""Tells the launcher whether SGLang has a model of its own. Its registry would import them all."""

import importlib
from pathlib import Path
from typing import Any

from accel.sglang.plan import Plan

_MODELS = "sglang.srt.models"


def class_path(plan: Plan, given: Any) -> str | None:
    """`module:name` of the model's class, "" if it is not known, or None for the fallback."""
    from sglang.srt.environ import envs
    from sglang.srt.hf_transformers import get_config

    if given.model_impl == "transformers":
        return None
    if envs.SGLANG_EXTERNAL_MODEL_PACKAGE.get():
        return ""
    config = get_config(plan.model or given.model_path, given.trust_remote_code, given.revision)
    for path in Path(importlib.import_module(_MODELS).__path__[0]).glob("*.py"):
        text = path.read_text()
        for name in config.architectures or ():
            if f"\nclass {name}(" in text and "EntryClass" in text:
                return f"{_MODELS}.{path.stem}:{name}"
    return None
