"""A script for SGLang's environment: the schemes that it picks for some layers of some exports.

Its kernels need a GPU. So this stops at its choice, and at the parameters that the scheme makes.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file
from sglang.srt.layers.moe import MoeRunnerBackend
from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors as stock
from sglang.srt.layers.quantization.compressed_tensors.schemes import compressed_tensors_wNa16

FUSED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "fused_qkv_a_proj_with_mqa": ["q_a_proj", "kv_a_proj_with_mqa"],
}


class FusedMoE(torch.nn.Module):
    pass


class ColumnParallelLinear(torch.nn.Module):
    pass


def linear(config, tensors, name):
    layer = ColumnParallelLinear()
    if not (found := config.get_scheme_dict(layer, name)):
        assert f"{name}.weight" in tensors or name == "lm_head"
        return None
    scheme = config._get_scheme_from_parts(found["weights"], None, found["format"])
    parent, _, own = name.rpartition(".")
    parts = [f"{parent}.{part}" for part in FUSED.get(own, [own])]
    scales = [tensors[f"{part}.weight_scale"] for part in parts]
    outputs, inputs = list(map(len, scales)), scales[0].shape[1] * found["weights"].group_size
    scheme.create_weights(
        layer,
        output_size=sum(outputs),
        input_size=inputs,
        output_partition_sizes=outputs,
        input_size_per_partition=inputs,
        params_dtype=tensors["model.norm.weight"].dtype,
        weight_loader=None,
    )
    for key, parameter in layer.named_parameters():
        own = [tensors[f"{part}.{key}"] for part in parts]
        stored = own[0] if key == "weight_shape" else torch.cat(own)
        assert (stored.shape, stored.dtype) == (parameter.shape, parameter.dtype), (name, key)
    if found["weights"].type == "int":
        padded = -(-sum(outputs) // 64) * 64
        compressed_tensors_wNa16._check_marlin_supports_padded_shape(padded, inputs, inputs, 32)
    return described(scheme, found)


def experts(config, name):
    found = config._get_moe_scheme_dict(FusedMoE(), name)
    with mock.patch.object(stock, "get_moe_runner_backend", lambda: MoeRunnerBackend.MARLIN):
        return found and described(config._get_moe_scheme_from_dict(found), found)


def described(scheme, found):
    return f"{type(scheme).__name__.removeprefix('CompressedTensors')} {found['weights'].num_bits}"


results = {}
for folder, names in json.loads(sys.argv[1]).items():
    fields = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    config = stock.CompressedTensorsConfig.from_config(fields | {"packed_modules_mapping": FUSED})
    tensors = load_file(Path(folder, "model.safetensors"))
    results[folder] = {
        name: experts(config, name) if name.endswith("experts") else linear(config, tensors, name)
        for name in names
    }
Path(sys.argv[2]).write_text(json.dumps(results))
