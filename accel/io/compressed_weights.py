"""Our stored matrices as the tensors of compressed-tensors, which Marlin reads too.

Its integers are ours with an offset of half their range, and its words hold the first code in the
lowest bits. So codes of 4 and 8 bits keep their bytes, and the others are only widened.
"""

from typing import Any, NamedTuple

import torch

from accel.io.packing_config import MatrixConfig
from quant import bits, grids
from quant.kernels.operand import slabs
from quant.methods import INTEGER

NVFP4 = "nvfp4"
# Marlin's thread blocks take 128 inputs and 64 outputs, or the other way round.
MARLIN_SIDE = 64


class Scheme(NamedTuple):
    """Symmetric weights in groups, and 16-bit activations."""

    bits: int
    group: int
    is_float: bool = False

    def __str__(self) -> str:
        return "NVFP4A16" if self.is_float else f"W{self.bits}A16"

    @property
    def format(self) -> str:
        return "nvfp4-pack-quantized" if self.is_float else "pack-quantized"

    def as_config(self) -> dict[str, Any]:
        """An entry of `config_groups`, but for its `targets`."""
        weights = {
            "num_bits": self.bits,
            "type": "float" if self.is_float else "int",
            "symmetric": True,
            "strategy": "tensor_group" if self.is_float else "group",
            "group_size": self.group,
            "dynamic": False,
        }
        return {"weights": weights, "input_activations": None, "format": self.format}


def scheme_of(entry: MatrixConfig) -> Scheme | None:
    """The narrowest that holds a matrix's values exactly, if any does."""
    if entry.rotated or entry.right or entry.inputs % entry.group:
        return None
    if entry.method == INTEGER:
        return Scheme(4 if (entry.bits or 0) <= 4 else 8, entry.group)
    return Scheme(4, entry.group, is_float=True) if entry.method == NVFP4 else None


def fits_marlin(outputs: int, inputs: int) -> bool:
    """Whether Marlin has a thread block for this shape as it is."""
    is_tiled = not (outputs % MARLIN_SIDE or inputs % MARLIN_SIDE)
    return is_tiled and not (outputs % (2 * MARLIN_SIDE) and inputs % (2 * MARLIN_SIDE))


def converted(
    entry: MatrixConfig,
    codes: torch.Tensor,
    scales: torch.Tensor,
    dtype: torch.dtype,
    scheme: Scheme,
    unit: float | None = None,
) -> dict[str, torch.Tensor]:
    """The tensors of a layer that has these rows and groups of a stored matrix.

    Args:
        codes: uint8 `[rows, groups * group * bits / 8]`, of its stored `weight`.
        scales: uint8 `[rows, groups]`, of its stored `weight_scales`.
        dtype: the model's, which integers' scales are given in.
        scheme: its `scheme_of`, or a wider one that it must share with its siblings.
        unit: for NVFP4, one that it must share with its siblings: the largest of theirs.
    """
    assert entry.unit and entry.bits
    if scheme.is_float:
        unit = unit or entry.unit
        # A scale that this makes subnormal may be rounded, which `rounded_groups` counts.
        shifted = grids.e4m3_of(scales) * (entry.unit / unit)
        return {
            "weight_packed": codes.clone(memory_format=torch.contiguous_format),
            "weight_scale": shifted.to(torch.float8_e4m3fn),
            "weight_global_scale": torch.tensor([1 / unit], dtype=torch.float32),
        }
    shape = (len(codes), scales.shape[1] * entry.group)
    words = codes.new_empty(shape[0], shape[1] * scheme.bits // 8)
    offset = (1 << scheme.bits - 1) - (1 << entry.bits - 1)
    for rows in slabs(*shape):
        own = codes[rows]
        words[rows] = (
            bits.pack(bits.unpack(own, entry.bits) + offset, scheme.bits) if offset else own
        )
    return {
        "weight_packed": words.view(torch.int32),
        "weight_scale": (grids.signed_scale_of(scales) * entry.unit).to(dtype),
        "weight_shape": torch.tensor(shape),
    }


def rounded_groups(
    entry: MatrixConfig, scales: torch.Tensor, tensors: dict[str, torch.Tensor]
) -> int:
    """How many of the stored `scales` `[rows, groups]` have another value in `converted`'s result.

    Only scales at the very bottom of E4M3's range, or of float16's, can.
    """
    decode = grids.e4m3_of if entry.method == NVFP4 else grids.signed_scale_of
    found = tensors["weight_scale"].float() / tensors.get("weight_global_scale", 1.0)
    return int((found != decode(scales) * (entry.unit or 1.0)).sum())
