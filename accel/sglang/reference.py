"""Probes transformers' own form of the served model, which SGLang's must agree with."""

import json
from typing import Any

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from accel.errors import AccelError
from accel.probe.anatomy import Anatomy, anatomy_of


def anatomy(model: str, revision: str | None, overrides: str) -> Anatomy:
    """`overrides` is JSON. SGLang replaces some config classes, so this reads the file again."""
    try:
        fields: dict[str, Any] = transformers.PreTrainedConfig.get_config_dict(
            model, revision=revision
        )[0]
        kind = getattr(transformers, CONFIG_MAPPING_NAMES[fields["model_type"]])
        config = kind.from_dict(_merged(fields, json.loads(overrides)))
    except Exception as error:  # the hub's and the validators' errors have no common base
        raise AccelError(f"transformers has no model for the config of {model}") from error
    return anatomy_of(config)


def _merged(fields: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """As in SGLang, the fields of a sub-config are overridden one by one."""
    nested = {
        name: fields[name] | value
        for name, value in overrides.items()
        if name.endswith("_config") and isinstance(value, dict) and fields.get(name)
    }
    return fields | overrides | nested
