"""Packed modules in a stock transformers model."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from accel.errors import AccelError, warn
from accel.io.checkpoint import MANIFEST, is_own_load
from accel.io.json_files import read_json
from accel.io.packing_config import PackingConfig
from accel.runtime.devices import warn_if_slow
from accel.runtime.packed_weights import PackedFiles
from quant import kernels
from quant.weights import Weight


class PackedModule(nn.Module):
    """A linear layer or an embedding. Its matrix is not a parameter: `.to()` rereads the file."""

    matrix: Weight

    def __init__(self, stock: Any, name: str, files: PackedFiles) -> None:
        super().__init__()
        self._name, self._files = name, files
        self.is_table = isinstance(stock, nn.Embedding)
        self.is_transposed = isinstance(stock, Conv1D)
        self.scale = stock.embedding_dim**0.5 if hasattr(stock, "embed_scale") else None
        self.bias = getattr(stock, "bias", None)
        self._place = torch.empty(0, dtype=stock.weight.dtype, device="cpu")

    def read(self, device: torch.device, dtype: torch.dtype | None = None) -> None:
        self._place = self._place.to(device, dtype)
        self.matrix = self._files.weight(self._name, device, self._place.dtype)
        if self.bias is not None:
            wanted = torch.float32 if device.type == "cpu" else self._place.dtype
            self.matrix.bias = self.bias.detach().to(device, wanted)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """`x` is `[..., inputs]`, or an embedding's ids."""
        if not self.is_table:
            return kernels.linear(x.float() if x.is_cpu else x, self.matrix).to(x.dtype)
        rows = self.matrix.rows(x)
        return (rows if self.scale is None else rows * self.scale).to(self._place.dtype)

    def _apply(self, function: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        super()._apply(function, recurse)
        moved = function(self._place)
        if (moved.device, moved.dtype) != (self._place.device, self._place.dtype):
            self.read(moved.device, moved.dtype)
        return self

    def extra_repr(self) -> str:
        entry = self._files.packing.modules[self._name]
        return f"{entry.inputs}, {entry.outputs}, {entry.method}"


class PackedLoader:
    """Hides the packed modules from transformers' loader, and reads them after it has run."""

    def __init__(self, model: Any, paths: Sequence[str] | None, packing: PackingConfig) -> None:
        if not paths:
            raise AccelError("a packed checkpoint loads only from its safetensors files")
        files, modules = PackedFiles(paths, packing), dict(model.named_modules())
        self._packing, self._folder = packing, Path(paths[0]).parent
        for name, entry in packing.modules.items():
            stock: Any = modules.get(name)
            shape = tuple(stock.weight.shape) if hasattr(stock, "weight") else ()
            shape = shape[::-1] if isinstance(stock, Conv1D) else shape
            if shape != (entry.outputs, entry.inputs):
                raise AccelError(
                    f"the quantization_config's {name} does not fit the model's config"
                )
            model.set_submodule(name, PackedModule(stock, name, files))
            # GPT-2's blocks would reach into their children to initialise a weight.
            model.get_submodule(name.rpartition(".")[0])._is_hf_initialized = True
        names = "|".join(map(re.escape, packing.modules))
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, rf"^({names})\.weight"}

    def finish(self, model: Any) -> None:
        if len({parameter.device for parameter in model.parameters()}) > 1:
            raise AccelError("a packed model cannot be split among devices by a device_map")
        warn_if_slow(model.device)
        self._packing.warn_if_ruined([self._packing.setting])
        if not is_own_load.get():
            _warn_of_settings(self._folder)
        for module in model.modules():
            if isinstance(module, PackedModule):
                module.read(model.device)


def _warn_of_settings(folder: Path) -> None:
    parts = read_json(folder / MANIFEST).get("parts") if (folder / MANIFEST).exists() else None
    if unused := [name for name in parts or () if name != "packed"]:
        warn(
            f"from_pretrained does not apply this bundle's {' and '.join(unused)} settings, "
            "only its packed weights; accel.load applies all"
        )
