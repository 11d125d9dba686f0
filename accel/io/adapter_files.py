"""Finds a PEFT adapter, and refuses the kinds that cannot run beside accel's weights."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from accel.errors import AccelError, explained
from accel.io.hub import find_folder
from accel.io.json_files import read_json

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# The names under which PEFT keeps a module that it has wrapped.
PEFT_WRAPPED = ("base_layer", "original_module")
# Fields of a PEFT config that must be empty, and what they turn on.
_REFUSED = {
    "is_prompt_learning": "a learned prompt",
    "alora_invocation_tokens": "activated LoRA",
    "use_dora": "DoRA",
    "target_parameters": "a LoRA on experts or other bare parameters",
    "trainable_token_indices": "trainable tokens",
    "layer_replication": "replicated layers",
}
# The others, such as PiSSA's, change the model's own weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class Adapter(NamedTuple):
    """`config` is PEFT's."""

    folder: Path
    config: Any


def require_peft(option: str) -> Any:
    with explained(f"{option} needs PEFT; pip install peft", ImportError):
        import peft
    return peft


def find_adapter(source: str, token: str | bool | None) -> Adapter:
    folder = find_folder(source, [CONFIG, WEIGHTS], token=token)
    if missing := [name for name in (CONFIG, WEIGHTS) if not (folder / name).is_file()]:
        raise AccelError(f"{source} is not a PEFT adapter in safetensors: it has no {missing[0]}")
    peft = require_peft("adapter")
    fields = read_json(folder / CONFIG)
    if (kind := fields.get("peft_type")) not in list(peft.PeftType):
        raise AccelError(f"{folder / CONFIG} has the unknown peft_type {kind!r}")
    with explained(f"cannot read {folder / CONFIG}", ValueError, TypeError):
        config = peft.PeftConfig.from_peft_type(**fields)
    check_adapters([config])
    if (start := getattr(config, "init_lora_weights", True)) not in _PLAIN_STARTS:
        raise AccelError(f"the adapter {source} was trained on weights that {start} had changed")
    config.inference_mode = True
    return Adapter(folder, config)


def check_adapters(configs: Iterable[Any]) -> None:
    for config in configs:
        if kind := next((k for name, k in _REFUSED.items() if getattr(config, name, None)), None):
            raise AccelError(
                f"an adapter with {kind} is not supported; if PEFT can merge it into the plain "
                "model, load the result"
            )
