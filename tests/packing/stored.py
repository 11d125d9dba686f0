"""Reads packed tensors as docs/packed-format.md describes them, without the package's help."""

import functools
import json

import torch
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

from tests import tiny

PLANES = ("weight", "weight_residual1", "weight_residual2", "weight_residual3")


def fields(packed, bits):
    stream = torch.stack([packed // 2**shift % 2 for shift in range(8)], 2).view(
        len(packed), -1, bits
    )
    return (stream.long() * 2 ** torch.arange(bits)).sum(2)


def small_float(codes, exponent_bits, mantissa_bits, bias):
    """A sign, an exponent and a mantissa, with subnormals."""
    codes = codes.long()
    exponent, mantissa = codes // 2**mantissa_bits % 2**exponent_bits, codes % 2**mantissa_bits
    sign = 1 - 2 * (codes // 2 ** (exponent_bits + mantissa_bits))
    return (
        sign
        * 2.0 ** (exponent.clamp(min=1) - bias)
        * ((exponent > 0) + mantissa / 2**mantissa_bits)
    )


def scaled(entry, own):
    if entry["method"] == "nvfp4":
        levels = small_float(fields(own["weight"], 4), 2, 1, 1)
        scales = small_float(own["weight_scales"], 4, 3, 7)
    else:
        levels = fields(own["weight"], entry["bits"]) - 2 ** (entry["bits"] - 1)
        scales = small_float(own["weight_scales"], 3, 4, -3)
    matrix = entry["unit"] * scales.repeat_interleave(entry["group"], 1) * levels
    if not entry.get("rotated"):
        return matrix
    hadamard = functools.reduce(torch.kron, 5 * [torch.tensor([[1.0, 1], [1, -1]]) / 2**0.5])
    return (matrix.unflatten(1, (-1, 32)) @ hadamard).flatten(1) * own["weight_rotation"]


def cells(codes, bits, scales):
    codes = codes.unflatten(1, (scales.shape[1], -1))
    return (scales[..., :1] + scales[..., 1:] * ((codes + 0.5) / 2**bits)).flatten(1)


def matrices(folder, weight_bits=8):
    tensors, found = load_file(folder / "model.safetensors"), {}
    modules = json.loads((folder / "config.json").read_text())["quantization_config"]["modules"]
    for name, entry in reversed(modules.items()):
        own = {
            key.rpartition(".")[2]: x for key, x in tensors.items() if key.startswith(name + ".")
        }
        if entry["method"] in ("tied", "dense"):
            matrix = own["weight"].float() if own else found["lm_head"]
        elif entry["method"] == "rrq":
            bits, codes = entry.get("bits", weight_bits), 0
            for plane in PLANES[: bits // 2]:
                codes = 4 * codes + fields(own[plane], 2)
            matrix = cells(codes, bits, own["weight_scales"])
        elif entry["method"] in ("integer", "nvfp4"):
            matrix = scaled(entry, own)
        else:
            scales = own["weight_scales"]
            steps = entry["unit"] * 2.0 ** (scales // 16) * (1 + scales % 16 / 16)
            codes = fields(own["weight"], 4).unflatten(1, (-1, 64))
            matrix = (steps * (codes - float(entry["centre"]))).flatten(1)[:, : entry["inputs"]]
            if (left := own.get("weight_left")) is not None:
                left = (
                    cells(left, 8, own["weight_left_scales"])
                    if entry["method"] == "archead"
                    else left
                )
                matrix += left.float() @ own["weight_right"]
        found[name] = matrix[:, : entry["inputs"]]
    return found


def expanded(source, folder, weight_bits=8):
    """A stock float32 model with the values that the packed one stands for."""
    model = tiny.plain(source)
    for name, matrix in matrices(folder, weight_bits).items():
        module = model.get_submodule(name)
        module.weight = torch.nn.Parameter(matrix.T if isinstance(module, Conv1D) else matrix)
    return model.requires_grad_(False)
