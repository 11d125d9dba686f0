"""Prepares checkpoints with third-party quantization for loading."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

# AutoFP8's names. Transformers would skip these tensors, and take the codes for the weights.
_FP8_NAMES = {r"\.weight_scale$": ".weight_scale_inv", r"\.input_scale$": ".activation_scale"}


def loading_options(quantization: Mapping[str, Any] | None) -> dict[str, Any]:
    """The `from_pretrained` keywords that the checkpoint's `quantization_config` needs."""
    is_fp8 = quantization and quantization.get("quant_method") == "fp8"
    return {"key_mapping": _FP8_NAMES} if is_fp8 else {}


def is_mxfp4(quantization: Mapping[str, Any] | None) -> bool:
    """gpt-oss's format. It is made dense, or transformers would fetch and run a kernel for it."""
    return bool(quantization and quantization.get("quant_method") == "mxfp4")


def check_scales_are_used(unused_tensors: Iterable[str]) -> None:
    if scales := [name for name in unused_tensors if ".weight_scale" in name]:
        raise ValueError(f"nothing in its quantization_config applies the scale {min(scales)}")


def decompress(model: Any) -> None:
    """Makes compressed-tensors weights dense, which that library delays until the first forward."""
    if not hasattr(model, "ct_decompress_hook"):
        return
    model.hf_quantizer.compressor.decompress_model(model)
    for name, module in list(model.named_modules()):
        scheme = getattr(module, "quantization_scheme", None)
        # If only the weights were quantized, the layer is plain and runs on our kernels.
        is_weight_only = scheme and not (scheme.input_activations or scheme.output_activations)
        if isinstance(module, nn.Linear) and is_weight_only:
            plain = nn.Linear(module.in_features, module.out_features, device="meta")
            plain.weight, plain.bias = module.weight, module.bias
            model.set_submodule(name, plain)
