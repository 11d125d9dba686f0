"""Makes checkpoints that other tools have quantized ready to run."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

# AutoFP8's names. Transformers would skip these tensors, and take the codes for the weights.
_FP8_NAMES = {r"\.weight_scale$": ".weight_scale_inv", r"\.input_scale$": ".activation_scale"}


def loading_options(quantization: Mapping[str, Any] | None) -> dict[str, Any]:
    """For `from_pretrained`, from the checkpoint's `quantization_config`."""
    is_fp8 = quantization and quantization.get("quant_method") == "fp8"
    return {"key_mapping": _FP8_NAMES} if is_fp8 else {}


def check_scales_are_used(unused_tensors: Iterable[str]) -> None:
    if scales := [name for name in unused_tensors if ".weight_scale" in name]:
        raise ValueError(f"nothing in its quantization_config applies the scale {min(scales)}")


def decompress(model: Any) -> None:
    """Does now what compressed-tensors leaves to the first forward: it makes the weights dense."""
    if not hasattr(model, "ct_decompress_hook"):
        return
    model.hf_quantizer.compressor.decompress_model(model)
    for name, module in list(model.named_modules()):
        scheme = getattr(module, "quantization_scheme", None)
        # With plain activations nothing is left of the format, so our own kernels can run it.
        if (
            isinstance(module, nn.Linear)
            and scheme
            and not (scheme.input_activations or scheme.output_activations)
        ):
            plain = nn.Linear(module.in_features, module.out_features, device="meta")
            plain.weight, plain.bias = module.weight, module.bias
            model.set_submodule(name, plain)
