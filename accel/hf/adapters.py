"""Applies a PEFT adapter, such as a LoRA, beside the loaded weights."""

from pathlib import Path
from typing import Any

import safetensors.torch

from accel.errors import AccelError, explained
from accel.io.hub import find_folder
from accel.io.shards import READ_ERRORS

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def find_adapter(source: str, token: str | bool | None) -> Path:
    folder = find_folder(source, [_CONFIG, _WEIGHTS], token=token)
    if missing := [name for name in (_CONFIG, _WEIGHTS) if not (folder / name).is_file()]:
        raise AccelError(f"{source} is not a PEFT adapter in safetensors: it has no {missing[0]}")
    with explained("adapter needs PEFT; pip install peft", ImportError):
        import peft  # noqa: F401
    return folder


def apply_adapter(model: Any, folder: Path) -> None:
    """Refuses an adapter with a tensor too many or too few, of which PEFT would only warn."""
    import peft

    problem = f"cannot apply the adapter {folder}"
    with explained(problem, ValueError, TypeError, KeyError, RuntimeError, *READ_ERRORS):
        config = peft.PeftConfig.from_pretrained(str(folder))
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise ValueError("it changes the prompt or follows it, and is not only weights")
        stored = safetensors.torch.load_file(folder / _WEIGHTS)
        config.inference_mode = True
        # Any other start is overwritten too, and some would read or change the model's weights.
        if getattr(config, "init_lora_weights", True) not in (
            True,
            False,
            "gaussian",
            "eva",
            "orthogonal",
        ):
            raise ValueError(
                f"it was trained on weights that {config.init_lora_weights} had changed"
            )
        peft.inject_adapter_in_model(config, model)
        # An adapter that was trained inside a vision wrapper has the wrapper's names.
        is_wrapped = any(".language_model." in name for name, _ in model.named_modules())
        tensors = {
            (key if is_wrapped else key.replace(".language_model.", ".")).removeprefix(
                "base_model.model."
            ): x
            for key, x in stored.items()
        }
        report = peft.set_peft_model_state_dict(model, tensors)
        missing = [key for key in report.missing_keys if ".default" in key]
        if report.unexpected_keys:
            raise ValueError(f"the model has no place for its {min(report.unexpected_keys)}")
        if missing:
            raise ValueError(f"it lacks {min(missing)}")
    model.requires_grad_(False).eval()
