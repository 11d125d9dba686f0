"""Reads packed tensors as docs/weights.md describes them, without the package's help."""

import json

import torch
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

from tests import tiny

PLANES = ("weight", "weight_residual1", "weight_residual2", "weight_residual3")


def fields(packed, bits):
    return torch.stack([packed // 2**shift % 2**bits for shift in range(0, 8, bits)], 2).flatten(1)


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
