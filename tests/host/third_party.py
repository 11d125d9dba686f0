"""Tiny checkpoints in other tools' quantized formats."""

import json

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

from tests import tiny

SIZES = {"hidden_size": 128, "intermediate_size": 256, "tie_word_embeddings": False}


@torch.no_grad()
def compressed_tensors(folder, preset, name="llama", ignore=("lm_head",), weights=None, **more):
    """`weights` has changes to the preset's arguments for the weights."""
    model, scheme = tiny.model(name, **SIZES), preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=weights)
    config = QuantizationConfig(config_groups={"all": scheme}, ignore=list(ignore), **more)
    apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            rows, groups = (*module.weight_scale.shape, 1)[:2]
            values = module.weight.view(rows, groups, -1)
            scale, zero = calculate_qparams(values.amin(2), values.amax(2), scheme.weights)
            module.weight_scale.copy_(scale.view_as(module.weight_scale))
            if not scheme.weights.symmetric:
                module.weight_zero_point.copy_(zero)
        for kind in ("input", "k", "v"):
            if hasattr(module, f"{kind}_scale"):
                getattr(module, f"{kind}_scale").fill_(0.05)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tiny.save(model, folder)
    compressor.update_config(folder)
    return folder


def per_tensor_fp8(folder, scale_name="weight_scale_inv", input_name="activation_scale"):
    """Gives the folder, and the dense model that it stands for."""
    model = tiny.model(**SIZES)
    tensors = load_file(tiny.save(model, folder) / "model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        scale = tensors[name].float().abs().max() / 448
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
        tensors[name.replace("weight", scale_name)] = scale
        tensors[name.replace("weight", input_name)] = torch.tensor(0.05)
        model.get_parameter(name).data = tensors[name].float() * scale
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    fp8 = {"quant_method": "fp8", "activation_scheme": "static"}
    fp8 |= {"weight_block_size": None} if scale_name == "weight_scale_inv" else {}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": fp8}))
    return folder, model.float()
