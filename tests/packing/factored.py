"""A tiny model that is wide enough to factor, and its factors as the manual describes them."""

import json

import torch
from transformers.pytorch_utils import Conv1D

import accel
from tests import tiny
from tests.packing import stored

SIZES = {"hidden_size": 192, "intermediate_size": 224, "head_dim": 32, "num_attention_heads": 6}
CHANGES = {
    "gpt2": {"n_embd": 192},
    "qwen2": SIZES | {"use_sliding_window": False, "layer_types": None, "num_key_value_heads": 1},
}
OPTIONS = {"low_rank": 0.7, "calibration_tokens": 1024, "device": "cpu"}


def source(folder, name="llama", **changes):
    """As in a trained model, a few directions carry most of each matrix."""
    model = tiny.model(name, **CHANGES.get(name, SIZES) | changes)
    for key, matrix in model.state_dict().items():
        if matrix.ndim == 2 and min(matrix.shape) >= 32 and (".layers." in key or ".h." in key):
            left, values, right = torch.linalg.svd(matrix.float(), full_matrices=False)
            matrix.copy_(left * values * 0.97 ** torch.arange(len(values)) @ right)
    return tiny.save(model, folder)


def compress(source, output, **options):
    """On random letters, which spares the writing."""
    letters = torch.randint(97, 123, (4000,), generator=torch.Generator().manual_seed(0))
    (data := output.with_suffix(".txt")).write_bytes(bytes(letters.tolist()))
    return accel.compress(source, output, data=data, **OPTIONS | options)


def entries(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]["modules"]


def expanded(source, folder, weight_bits=8):
    """A stock float32 model with the products of the stored factors."""
    model, found = tiny.plain(source), stored.matrices(folder, weight_bits)
    for name, entry in entries(folder).items():
        if not name.endswith("_right"):
            matrix = found[name] @ found[entry["right"]] if "right" in entry else found[name]
            module = model.get_submodule(name)
            module.weight = torch.nn.Parameter(matrix.T if isinstance(module, Conv1D) else matrix)
    return model.requires_grad_(False)
