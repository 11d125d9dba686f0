"""Applies a PEFT adapter, such as a LoRA, beside the loaded weights."""

from typing import Any

import safetensors.torch

from accel.errors import explained
from accel.io.adapter_files import WEIGHTS, Adapter
from accel.io.shards import READ_ERRORS


def apply_adapter(model: Any, adapter: Adapter) -> None:
    """Refuses an adapter with a tensor too many or too few, of which PEFT would only warn."""
    import peft

    problem = f"cannot apply the adapter {adapter.folder}"
    with explained(problem, ValueError, TypeError, KeyError, RuntimeError, *READ_ERRORS):
        stored = safetensors.torch.load_file(adapter.folder / WEIGHTS)
        peft.inject_adapter_in_model(adapter.config, model)
        tensors = {name.removeprefix("base_model.model."): x for name, x in stored.items()}
        # An adapter that was trained inside a vision wrapper has the wrapper's names.
        if not any(".language_model." in name for name, _ in model.named_modules()):
            tensors = {name.replace(".language_model.", "."): x for name, x in tensors.items()}
        # PEFT saves the frozen table beside a LoRA on it.
        if getattr(model, "is_quantized", False):
            tensors = {k: x for k, x in tensors.items() if not k.endswith(".base_layer.weight")}
        report = peft.set_peft_model_state_dict(model, tensors)
        if report.unexpected_keys:
            raise ValueError(f"the model has no place for its {min(report.unexpected_keys)}")
        if missing := [key for key in report.missing_keys if ".default" in key]:
            raise ValueError(f"it lacks {min(missing)}")
    model.requires_grad_(False).eval()
