"""The layers of a compressed-tensors checkpoint. That library has no kernels of its own."""

import inspect
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import transformers
from torch import nn

from quant import bits
from quant.grids import GROUP, Grid
from quant.packed import PackedWeight

METHOD = "compressed-tensors"
_TENSORS = {"weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "bias"}
_SMALLEST_GROUP = 32


class IntegerLinear(nn.Module):
    """Holds a layer's integer codes until it is on its device, where they become a `PackedWeight`.

    A value is `scale * (code - zero)`. Codes lie along a row of int32, lowest bits first, and the
    zeros of a group down a column.
    """

    weight_packed: torch.Tensor
    weight_scale: torch.Tensor
    weight_zero_point: torch.Tensor | None

    def __init__(self, layer: Any, grid: Grid) -> None:
        super().__init__()
        self.grid, self.shape, self.bias = grid, (layer.out_features, layer.in_features), layer.bias
        for name in ("weight_packed", "weight_scale", "weight_zero_point"):
            tensor = getattr(layer, name, None)
            self.register_buffer(name, None if tensor is None else tensor.data)

    def packed(self, dtype: torch.dtype) -> PackedWeight:
        """The codes stay as they are. Only each group's lowest value is rounded, to float16."""
        width, scale = self.grid.bits, self.weight_scale.float()
        zero: Any = 1 << width - 1
        if self.weight_zero_point is not None:
            zero = _unpacked(self.weight_zero_point.T, width).T[: len(scale)]
        scales = torch.stack((-(zero + 0.5) * scale, scale * (1 << width)), 2).half()
        scales = scales.repeat_interleave(self.shape[1] // self.grid.group // scale.shape[1], 1)

        def read(rows: slice) -> tuple[torch.Tensor, torch.Tensor]:
            return _unpacked(self.weight_packed[rows], width), scales[rows]

        return PackedWeight(self.grid, self.shape, read, scale.device, dtype)


def keep_codes(model: Any, names: Iterable[str]) -> None:
    """Replaces each of these layers that our packed kernels can run with an `IntegerLinear`."""
    for name in names:
        if grid := _grid_of(layer := model.get_submodule(name)):
            model.set_submodule(name, IntegerLinear(layer, grid))


def decompress(model: Any) -> int:
    """Makes the layers dense, which the library delays until the first forward, and counts them."""
    if not hasattr(model, "ct_decompress_hook"):
        return 0
    from compressed_tensors.offload import remove_dispatch  # type: ignore[import-untyped]

    model.hf_quantizer.compressor.decompress_model(model)
    # That has wrapped every module in an offloader, which would undo a move to another device.
    remove_dispatch(model)
    count = 0
    for name, module in list(model.named_modules()):
        if getattr(vars(module).get("forward"), "__func__", None) is type(module).forward:
            del module.forward
        scheme = getattr(module, "quantization_scheme", None)
        count += bool(scheme and scheme.weights)
        # If only the weights were quantized, the layer is plain and runs on our kernels.
        if isinstance(module, nn.Linear) and _is_weight_only(scheme):
            plain = nn.Linear(module.in_features, module.out_features, device="meta")
            plain.weight, plain.bias = module.weight, module.bias
            model.set_submodule(name, plain)
    return count


def fits_scaled_mm(quantization: Mapping[str, Any]) -> bool:
    """Whether transformers can run it on torch's FP8 product, which has a scale for each row."""
    options = inspect.signature(transformers.CompressedTensorsConfig).parameters
    groups = (quantization.get("config_groups") or {}).values()
    schemes = [
        (group["weights"].get("strategy"), group.get("input_activations"))
        for group in groups
        if isinstance(group, Mapping) and _is_fp8(group.get("weights"))
    ]
    fit = [strategy in ("channel", "tensor") and _is_fp8(inputs) for strategy, inputs in schemes]
    return "use_optimized_inference" in options and bool(fit) and all(fit)


def _is_fp8(arguments: Mapping[str, Any] | None) -> bool:
    return bool(arguments and (arguments.get("type"), arguments.get("num_bits")) == ("float", 8))


def _is_weight_only(scheme: Any) -> bool:
    return bool(scheme and not (scheme.input_activations or scheme.output_activations))


def _grid_of(layer: Any) -> Grid | None:
    scheme: Any = getattr(layer, "quantization_scheme", None)
    names = layer.state_dict().keys()
    if type(layer) is not nn.Linear or not _is_weight_only(scheme) or not names <= _TENSORS:
        return None
    weights = scheme.weights
    if "weight_packed" not in names or weights.type != "int" or weights.num_bits not in (2, 4, 8):
        return None
    if weights.strategy not in ("group", "channel"):
        return None
    size = weights.group_size if weights.strategy == "group" else layer.in_features
    group = math.gcd(size, GROUP)
    fits = group >= _SMALLEST_GROUP and not layer.in_features % size
    return Grid(weights.num_bits, group) if fits else None


def _unpacked(words: torch.Tensor, width: int) -> torch.Tensor:
    return bits.unpack(words.flatten().view(torch.uint8).view(len(words), -1), width)
