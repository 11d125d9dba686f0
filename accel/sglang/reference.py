"""Probes transformers' own form of the served model, which SGLang's must agree with."""

import json
import sys
from typing import Any

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from accel.probe.anatomy import Anatomy, anatomy_of
from accel.probe.configs import auto_class


def anatomy(model: str, revision: str | None, overrides: str) -> Anatomy | None:
    """None if transformers lacks the model, or has it with an attention that cannot be probed.

    `overrides` is JSON. SGLang replaces some config classes, so this reads the file again.
    """
    try:
        fields = transformers.PreTrainedConfig.get_config_dict(model, revision=revision)[0]
        fields = _merged(fields, json.loads(overrides))
        config = _config_class(fields).from_dict(fields)
        source = sys.modules[auto_class(config)._model_mapping[type(config)].__module__]
    except Exception:  # the hub's and the validators' errors have no common base
        return None
    return anatomy_of(config) if "ALL_ATTENTION_FUNCTIONS" in vars(source) else None


def _config_class(fields: dict[str, Any]) -> Any:
    """Kimi K2, for one, has a type of its own and DeepSeek-V3's architecture."""
    if name := CONFIG_MAPPING_NAMES.get(fields["model_type"]):
        return getattr(transformers, name)
    return getattr(transformers, fields["architectures"][0]).config_class


def _merged(fields: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """As in SGLang, the fields of a sub-config are overridden one by one."""
    nested = {
        name: fields[name] | value
        for name, value in overrides.items()
        if name.endswith("_config") and isinstance(value, dict) and fields.get(name)
    }
    return fields | overrides | nested
