"""A model that the user has loaded already, in the place of a checkpoint."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import PreTrainedModel

from accel.config.weights import WeightSettings
from accel.errors import AccelError, warn
from accel.io import compressed_layers
from accel.io.adapter_files import PEFT_WRAPPED, check_adapters
from accel.io.checkpoint import Checkpoint
from accel.io.third_party import Devices
from accel.probe.anatomy import anatomy_of, holds, outline_of
from accel.probe.configs import auto_class


@dataclass(frozen=True)
class LoadedModel(Checkpoint):
    """`folder` is where it came from, if that is still known. Only its tokenizer is read there."""

    model: Any = None

    @classmethod
    def of(cls, given: Any) -> "LoadedModel":
        """Takes a transformers model, or a `PeftModel` around one."""
        model = given.get_base_model() if hasattr(given, "get_base_model") else given
        if not isinstance(model, PreTrainedModel):
            raise AccelError(
                f"source must be a name, a path or a model, not a {type(given).__name__}"
            )
        if hasattr(model, "_accel"):
            raise AccelError("this model has come from accel.load already; load its source again")
        stock = auto_class(model.config)._model_mapping[type(model.config)]
        if type(model) is not stock and not model.can_generate():
            raise AccelError(
                f"a {type(model).__name__} cannot generate text; give a {stock.__name__}"
            )
        check_adapters(getattr(given, "peft_config", {}).values())
        found = cls(model.name_or_path or type(model).__name__, _folder_of(model), model=model)
        found._check_unchanged()
        return found

    def _check_unchanged(self) -> None:
        """The probe and the trial see only what the config builds."""
        modules, anatomy = dict(self.model.named_modules(remove_duplicate=False)), self.anatomy
        for name, expected in anatomy.outline.items():
            module = modules.get(name)
            # PEFT and quantizers replace the modules that hold weights.
            is_wrapped = module is not None and not module._modules.keys().isdisjoint(PEFT_WRAPPED)
            if module is not None and (
                is_wrapped
                or name in anatomy.matrices
                or any(holds(x, name) for x in anatomy.experts)
            ):
                continue
            actual = {} if module is None else outline_of(module)
            if changed := [key for key, value in expected.items() if actual.get(key) != value]:
                raise AccelError(
                    f"the {changed[-1]} of {name} is not what the model's config gives, and accel "
                    "runs only a model that its config describes"
                )

    @functools.cached_property
    def config(self) -> Any:
        return self.model.config

    @functools.cached_property
    def anatomy(self) -> Any:
        return anatomy_of(self.model.config, type(self.model))

    @functools.cached_property
    def packing(self) -> None:
        return None

    def read_as(self, chosen: WeightSettings) -> "LoadedModel":
        if chosen != WeightSettings():
            raise AccelError(
                "weight_bits, activation_bits and shortlist apply to files, not to a loaded model"
            )
        return self

    def _load(
        self, dtype: torch.dtype | str, devices: Devices | None, layers: Iterable[str]
    ) -> tuple[Any, bool]:
        # A cast would also round the tensors that transformers keeps in float32.
        if dtype not in ("auto", self.model.dtype):
            raise AccelError(
                f"the model is {self.model.dtype}; give dtype to from_pretrained instead"
            )
        if compressed_layers.decompress(self.model) and self.model.device.type != "cpu":
            warn(
                "this model's compressed-tensors layers are made dense; given its name, accel.load "
                "keeps most of them packed on a GPU"
            )
        return self.model, False

    def lossless_dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.model.dtype
        return dtype

    def fingerprint(self) -> str:
        """That of the files that it was loaded from, or none."""
        try:
            return super().fingerprint()
        except AccelError:
            return ""


def _folder_of(model: Any) -> Path:
    if (name := model.name_or_path) and not Path(name).is_dir() and name.count("/") < 2:
        revision = getattr(model.config, "_commit_hash", None)
        if isinstance(
            config := try_to_load_from_cache(name, "config.json", revision=revision), str
        ):
            return Path(config).parent
    return Path(name or "/nonexistent")
