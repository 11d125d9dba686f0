"""Decides how a checkpoint with third-party quantization is loaded, for its target devices."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from accel.errors import warn
from accel.io import compressed_layers
from quant.kernels import backends

# Devices by module name, or one of transformers' strategies, which use the GPUs.
Devices = Mapping[str, torch.device] | str

# Transformers would download these formats' kernels from the hub, and run them.
_FP8, _ONLY_ON_HUB_KERNELS = ("fp8", "mxfp8"), ("eetq", "metal", "nvfp4")
# Its own switch for that is on by default. Only setting it counts as asking.
HUB_KERNELS = "USE_HUB_KERNELS"
FP8_CAPABILITY = (8, 9)
# AutoFP8's names. Transformers would skip these tensors, and take the codes for the weights.
_FP8_NAMES = {r"\.weight_scale$": ".weight_scale_inv", r"\.input_scale$": ".activation_scale"}
_EXPERT_SCALE = re.compile(r"\.experts\.\d+\.\w+\.weight_global_scale$")


class Loading:
    """One load of a quantized checkpoint. Its errors are ValueError.

    Args:
        quantization: the checkpoint's `quantization_config`.
        devices: where it will run, if that is known.

    Attributes:
        config: the `quantization_config` to load it with.
        keywords: those that `from_pretrained` needs.
    """

    def __init__(
        self, quantization: Mapping[str, Any], devices: Devices | None, dtype: torch.dtype | None
    ) -> None:
        self.config, self.keywords = dict(quantization), dict[str, Any]()
        self._method = method = quantization.get("quant_method", "bitsandbytes")
        if isinstance(devices, str):
            places = {torch.device("cuda", index) for index in range(torch.cuda.device_count())}
        else:
            places = set(devices.values()) if devices else {torch.device("cpu")}
        self._gpus = {place for place in places if place.type != "cpu"}
        has_fp8 = all(
            place.type == "cuda" and torch.cuda.get_device_capability(place) >= FP8_CAPABILITY
            for place in places
        )
        is_asked = os.environ.get(HUB_KERNELS, "").lower() in ("1", "on", "true", "y", "yes")
        advice = f"set {HUB_KERNELS}=YES to let transformers download its kernels and run them"
        self._advice = f"; {advice}" * (method in _FP8 and has_fp8 and not is_asked)

        if method in _ONLY_ON_HUB_KERNELS and not is_asked:
            raise ValueError(f"its {method} layers need code from the hub; {advice}")
        if method == "fp8":
            self.keywords["key_mapping"] = _FP8_NAMES
        if method == "mxfp4" or (method in _FP8 and not (has_fp8 and is_asked)):
            self.config["dequantize"] = True
        elif method == compressed_layers.METHOD:
            if (
                has_fp8
                and dtype is torch.bfloat16
                and compressed_layers.fits_scaled_mm(self.config)
            ):
                self.config["use_optimized_inference"] = True
        elif devices and (self._gpus or torch.cuda.is_available()):
            # The library picks its kernels by the devices, and lays its tensors out for them.
            if self._gpus and self._gpus != places:
                raise ValueError(f"{method} layers cannot be split between a GPU and the CPU")
            self.keywords["device_map"] = devices if isinstance(devices, str) else _plain(devices)

    @property
    def is_placed(self) -> bool:
        """Whether `from_pretrained` puts the model on its devices."""
        return "device_map" in self.keywords

    def finish(self, model: Any, layers: Iterable[str], has_experts: bool) -> None:
        """`layers` names the matrices that our packed kernels may take over on a GPU."""
        spilled = {"cpu", "disk"} & {*map(str, getattr(model, "hf_device_map", {}).values())}
        if self._gpus and spilled:
            raise ValueError("it does not fit the free memory of the GPUs")
        is_compressed = self._method == compressed_layers.METHOD
        if is_compressed and {backends.backend_on(gpu) for gpu in self._gpus} == {backends.TRITON}:
            compressed_layers.keep_codes(model, layers)
        count = compressed_layers.decompress(model)
        dense = "weights" if self.config.get("dequantize") else f"{count} layers" * bool(count)
        if is_compressed and has_experts and dense != "weights":
            dense = f"experts and {dense}" if dense else "experts"
        if dense and self._gpus:
            warn(
                f"this {self._method} checkpoint's {dense} are made dense on the GPU, so they save "
                f"no memory and no time{self._advice}"
            )


def quantization_of(config: Any) -> Any:
    """Transformers also reads a `quantization_config` that only the text model's config has."""
    parts = (config, config.get_text_config(decoder=True))
    return next(filter(None, (getattr(x, "quantization_config", None) for x in parts)), None)


def is_mxfp4(quantization: Mapping[str, Any] | None) -> bool:
    """gpt-oss's format. It is made dense, or transformers would fetch and run a kernel for it."""
    return bool(quantization and quantization.get("quant_method") == "mxfp4")


def check_scales_are_used(unused_tensors: Iterable[str]) -> None:
    if scales := [name for name in unused_tensors if ".weight_scale" in name]:
        raise ValueError(f"nothing in its quantization_config applies the scale {min(scales)}")


def check_experts_scales(stored_tensors: Iterable[str], model: Any) -> None:
    """Where transformers stacks NVFP4 experts, it leaves their global scales out silently."""
    is_scaled = any(map(_EXPERT_SCALE.search, stored_tensors))
    if is_scaled and not any(".experts.0." in name for name, _ in model.named_modules()):
        raise ValueError("transformers drops the global scale of its NVFP4 experts")


def _plain(devices: Mapping[str, torch.device]) -> dict[str, int | str]:
    """As accelerate writes a map, which is the form that every library reads."""
    return {
        name: torch.empty(0, device=place).device.index if place.type == "cuda" else str(place)
        for name, place in devices.items()
    }
