"""Reads OSCAR's published rotation files."""

from pathlib import Path

import torch

from accel.errors import AccelError, explained
from accel.probe.model_spec import ModelSpec
from kvcache.calibration import oscar
from kvcache.quantization.basis import Basis


def read_rotations(folder: Path, spec: ModelSpec) -> tuple[list[tuple[Basis, Basis]], list[str]]:
    """Each layer's key and value basis, and the names of the two files."""
    shapes = {
        (layer.kv_heads, layer.head_dim, layer.value_dim, layer.is_latent) for layer in spec.layers
    }
    heads, dim, value_dim, is_latent = shapes.pop()
    if shapes or dim != value_dim or is_latent:
        raise AccelError("rotations need K and V of one shape in every layer; calibrate instead")
    bases = {}
    for pattern in ("k_rotation*.pt", "v_rotation*.pt"):
        if len(paths := list(folder.glob(pattern))) != 1:
            raise AccelError(f"{folder} must hold one {pattern} file, and has {len(paths)}")
        [path] = paths
        # Unpickling fails in many ways.
        with explained(f"cannot read {path} as plain tensors", Exception):
            content = torch.load(path, map_location="cpu", weights_only=True)
        with explained(f"cannot use {path}", ValueError):
            bases[path.name] = oscar.bases_from_file(content, len(spec.layers), heads, dim)
    return list(zip(*bases.values(), strict=True)), list(bases)
