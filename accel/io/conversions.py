"""Runs transformers' conversions between a checkpoint's tensors and a model's, one at a time.

`from_pretrained` renames tensors and joins them, as it does most experts, but only for a whole
model.
"""

import copy
from collections import defaultdict
from typing import Any

import torch
from transformers import core_model_loading as core
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.quantizers.auto import AutoHfQuantizer

from accel.errors import AccelError, explained
from accel.io.shards import Shards
from accel.probe.configs import auto_class

# Both stacks of one layer's experts.
KEPT_CONVERSIONS = 2


class ConvertedTensors:
    """The files' tensors under the names of `model`, which is on the meta device.

    Tensors that the model lacks are left out. MXFP4 is made dense.

    Attributes:
        shapes: those of the tensors that there are.
    """

    def __init__(self, shards: Shards, model: Any, is_mxfp4: bool = False) -> None:
        self._shards, self._model = shards, model
        # For the first tensor that each conversion makes: each source's name and its pattern.
        self._sources: dict[str, dict[str, str]] = defaultdict(dict)
        self._converters: dict[str, Any] = {}
        self._kept: dict[str, dict[str, torch.Tensor]] = {}
        # Each tensor's name in the files, or the first one of its conversion.
        self._renamed: dict[str, str] = {}
        self._firsts: dict[str, str] = {}
        self._match(_mxfp4_quantizer() if is_mxfp4 else None)
        self.shapes = {name: shards.shapes[key] for name, key in self._renamed.items()}
        for first in self._sources:
            for name, tensor in self._outline(first).items():
                self._firsts[name], self.shapes[name] = first, tuple(tensor.shape)

    def __getitem__(self, name: str) -> torch.Tensor:
        """Callers share the result, so they must not write to it."""
        if name not in self._firsts:
            return self._shards.view(self._renamed[name])
        if (first := self._firsts[name]) not in self._kept:
            while len(self._kept) >= KEPT_CONVERSIONS:
                del self._kept[next(iter(self._kept))]
            self._kept[first] = self._convert(first, dict(self._shards.views(self._sources[first])))
        return self._kept[first][name]

    def _match(self, quantizer: Any) -> None:
        transforms: list[Any] = get_model_conversion_mapping(self._model, None, quantizer)
        renamings = [x for x in transforms if isinstance(x, core.WeightRenaming)]
        converters = [x for x in transforms if isinstance(x, core.WeightConverter)]
        by_pattern = {pattern: x for x in converters for pattern in x.source_patterns}
        prefix, state = self._model.base_model_prefix, self._model.state_dict()
        # Experts are stacked in this order.
        for key in sorted(self._shards.shapes, key=core.dot_natural_key):
            name, pattern = core.rename_source_key(key, renamings, converters, prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
            if name in state and pattern is None:
                self._renamed.setdefault(name, key)
            elif name in state and pattern:
                self._converters.setdefault(name, by_pattern[pattern])
                self._sources[name][key] = pattern

    def _outline(self, first: str) -> dict[str, torch.Tensor]:
        """A conversion's results without their values, unless it has to read some."""
        keys = self._sources[first]
        try:
            return self._convert(first, {key: self._shards.outline(key) for key in keys})
        except AccelError:
            return self._convert(first, dict(self._shards.views(keys)))

    def _convert(self, first: str, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self._converters[first])
        for key, pattern in self._sources[first].items():
            converter.add_tensor(first, key, pattern, tensors.pop(key))
        # An operation may raise anything.
        with explained(f"the tensors of {first} in {self._shards.folder} do not fit", Exception):
            made = converter.convert(first, model=self._model, config=self._model.config)
        return {name: (x[0] if isinstance(x, list) else x).detach() for name, x in made.items()}


def meta_model(config: Any) -> Any:
    with torch.device("meta"):
        return auto_class(config).from_config(copy.deepcopy(config))


def reverted(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Some of the model's tensors as `save_pretrained` would write them."""
    found: dict[str, torch.Tensor] = core.revert_weight_conversion(model, tensors)
    return found


def _mxfp4_quantizer() -> Any:
    config: Any = {"quant_method": "mxfp4", "dequantize": True}
    return AutoHfQuantizer.from_config(config, pre_quantized=True)
