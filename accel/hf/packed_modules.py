"""Packed modules in a stock transformers model."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from accel.errors import AccelError, warn
from accel.hf.experts import Experts
from accel.hf.modules import Embedding, Linear, TransposedLinear, mix_in, take_over
from accel.io.checkpoint import MANIFEST, is_own_load
from accel.io.json_files import read_json
from accel.io.packing_config import PackingConfig
from accel.probe.experts import ExpertLayout
from accel.runtime.devices import warn_if_slow
from accel.runtime.packed_weights import PackedFiles
from quant import kernels

_Module: Any = nn.Module


class Packed(_Module):
    """Its matrices are neither parameters nor in the state dict: `.to()` rereads the file."""

    files: PackedFiles
    packed_name: str

    def read(self, like: torch.Tensor) -> None:
        """`like` has the model's dtype and this module's device."""
        self.like, self.matrix = like, self.files.weight(self.packed_name, like.device, like.dtype)
        if (bias := self._parameters.get("bias")) is not None:
            self.matrix.bias = bias.detach().to(torch.float32 if like.is_cpu else like.dtype)

    def _apply(self, function: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        super()._apply(function, recurse)
        moved = function(self.like)
        if (moved.device, moved.dtype) != (self.like.device, self.like.dtype):
            self.read(moved)
        return self

    def _save_to_state_dict(self, *arguments: Any) -> None:
        nn.Module._save_to_state_dict(self, *arguments)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        nn.Module._load_from_state_dict(self, *arguments)


class PackedLinear(Packed, Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return kernels.linear(x.float() if x.is_cpu else x, self.matrix).to(x.dtype)


class PackedTransposedLinear(Packed, TransposedLinear):
    forward = PackedLinear.forward


class PackedEmbedding(Packed, Embedding):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.matrix.rows(x).to(self.like.dtype)


class PackedExperts(Packed):
    """Each stack of experts is stored as one matrix, with their rows one after another."""

    def read(self, like: torch.Tensor) -> None:
        self.like, matrices, experts = like, [], self.layout.experts
        for name, (outputs, _) in self.layout.shapes.items():
            key, place = f"{self.packed_name}.{name}", (like.device, like.dtype)
            if like.is_cpu:
                starts = range(0, experts * outputs, outputs)
                matrices += [self.files.weight(key, *place, range(x, x + outputs)) for x in starts]
            else:
                matrices.append(self.files.stack(key, experts, *place))
        self.matrices = tuple(matrices)


class PackedLoader:
    """Hides the packed matrices from transformers' loader, and reads them after it has run."""

    def __init__(self, model: Any, paths: Sequence[str] | None, packing: PackingConfig) -> None:
        if not paths:
            raise AccelError("a packed checkpoint loads only from its safetensors files")
        self._files, self._folder = PackedFiles(paths, packing), Path(paths[0]).parent
        self._modules: dict[str, tuple[Any, ExpertLayout | None]] = {}
        modules, factors = dict(model.named_modules()), packing.right_factors
        for name in (name for name in packing.modules if name not in factors):
            owner, _, key = (f"{name}.weight" if name in modules else name).rpartition(".")
            module: Any = modules.get(owner)
            layout = (
                ExpertLayout.of(module) if owner not in self._modules else self._modules[owner][1]
            )
            if layout:
                shape = layout.stacked(key) if key in layout.shapes else ()
            else:
                shape = tuple(module.weight.shape) if hasattr(module, "weight") else ()
                shape = shape[::-1] if isinstance(module, Conv1D) else shape
            if module is None or shape != packing.shape(name):
                raise AccelError(
                    f"the quantization_config's {name} does not fit the model's config"
                )
            # It stays as a plain attribute on the meta device, for the model to initialise.
            vars(module)[key] = module._parameters.pop(key).detach()
            self._modules[owner] = module, layout
        names = "|".join(map(re.escape, packing.modules))
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, rf"^({names})\.weight"}

    def finish(self, model: Any) -> None:
        is_split = len({parameter.device for parameter in model.parameters()}) > 1
        if is_split and not is_own_load.get():
            raise AccelError("only accel.load can split a packed model among devices")
        like = next((x for x in model.parameters() if x.is_floating_point()), torch.empty(0))
        like, packing = like.new_empty(0, dtype=model.config.dtype), self._files.packing
        warn_if_slow(like.device)
        packing.warn_if_ruined([packing.setting])
        if not is_own_load.get():
            _warn_of_settings(self._folder)
        for name, (module, layout) in self._modules.items():
            if layout:
                mix_in(module, Experts)
                module.layout, module.unpacked_class = layout, type(module)
                mix_in(module, PackedExperts)
            elif isinstance(module, nn.Embedding):
                take_over(module, PackedEmbedding)
            else:
                take_over(
                    module, PackedTransposedLinear if isinstance(module, Conv1D) else PackedLinear
                )
            module.hide(*(layout.shapes if layout else ["weight"]))
            module.files, module.packed_name = self._files, name
            module.read(like)


def _warn_of_settings(folder: Path) -> None:
    parts = read_json(folder / MANIFEST).get("parts") if (folder / MANIFEST).exists() else None
    if unused := [name for name in parts or () if name != "packed"]:
        warn(
            f"from_pretrained does not apply this bundle's {' and '.join(unused)} settings, "
            "only its packed weights; accel.load applies all"
        )
