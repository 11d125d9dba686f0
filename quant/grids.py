"""Quantization grids: how integer codes map to values. Each group of a row has its own scales."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

GROUP = 64
# The inputs that a rotation mixes.
ROTATION_BLOCK = 32
# Puts a scale code's 4 bits of exponent and 4 of mantissa into a float32, from 1 to 63,488.
SCALE_SHIFT, SCALE_BIAS = 19, 127 << 23
LARGEST_SCALE = 63488
# The kinds of one-byte scale, and the largest value of the last two.
UNSIGNED, SIGNED, FLOAT4 = range(3)
LARGEST_SIGNED, LARGEST_E4M3 = 1984, 448
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# Makes the float16 that has a signed scale's bits a whole number.
_SIGNED_GAIN = 2.0**18


class Grid(NamedTuple):
    """Without a `unit`, a group has a float16 `low` and `width`, and a code names a cell's middle:
    `low + width * (code + 0.5) / 2**bits`. Dropping a code's low bits then gives a coarser grid.

    With one, a group has a scale code of one byte: `unit * scale * (code - centre)`.

    | `kind` | The scale | The code |
    |---|---|---|
    | `UNSIGNED` | E4M4, from 1 | A whole number |
    | `SIGNED` | E3M4 with a sign and subnormals, from -1,984 to 1,984 | A whole number |
    | `FLOAT4` | E4M3, as in NVFP4 | E2M1 with a sign, and `centre` is 0 |
    """

    bits: int
    group: int = GROUP
    unit: float | None = None
    centre: float = 0.0
    kind: int = UNSIGNED

    def step_and_zero(self, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each `[rows, groups]`, for `scales` `[rows, groups, 2 or 1]`. Zero is code 0's value."""
        if self.unit is None:
            step = scales[..., 1].float() / (1 << self.bits)
            return step, scales[..., 0].float() + step / 2
        step = (scale_of, signed_scale_of, e4m3_of)[self.kind](scales[..., 0]) * self.unit
        return step, -self.centre * step

    def decode(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """Float32 `[rows, groups * group]`, from `codes` of that shape and their `scales`."""
        step, zero = (part[..., None] for part in self.step_and_zero(scales))
        levels = e2m1_of(codes) if self.kind == FLOAT4 else codes.float()
        return torch.addcmul(zero, levels.unflatten(1, (-1, self.group)), step).flatten(1)


def grouped(rows: torch.Tensor, group: int = GROUP) -> torch.Tensor:
    """Float32 `[n, groups, group]` from `rows` `[n, inputs]`, padded with zeros."""
    return F.pad(rows.float(), (0, -rows.shape[1] % group)).unflatten(1, (-1, group))


def scale_of(codes: torch.Tensor) -> torch.Tensor:
    """The float32 values `[...]` of scale codes `[...]`."""
    return ((codes.int() << SCALE_SHIFT) + SCALE_BIAS).view(torch.float32)


def scale_code(scales: torch.Tensor) -> torch.Tensor:
    """The uint8 codes `[...]` nearest to float32 `scales` `[...]`."""
    bits = scales.clamp(1, LARGEST_SCALE).view(torch.int32) - SCALE_BIAS
    return (bits + (1 << SCALE_SHIFT - 1) >> SCALE_SHIFT).to(torch.uint8)


def signed_scale_of(codes: torch.Tensor) -> torch.Tensor:
    """The float32 values `[...]` of uint8 `SIGNED` scale codes `[...]`."""
    halves = codes.view(torch.int8).short() << 6 & ~0x6000
    return halves.view(torch.float16).float() * _SIGNED_GAIN


def signed_scale_code(scales: torch.Tensor) -> torch.Tensor:
    """The uint8 codes `[...]` nearest to float32 `scales` `[...]`, except those of zero."""
    halves = (scales.abs().clamp(1, LARGEST_SIGNED) / _SIGNED_GAIN).half().view(torch.int16)
    return (halves + 32 >> 6).to(torch.uint8) | (scales < 0).to(torch.uint8) << 7


def e4m3_of(codes: torch.Tensor) -> torch.Tensor:
    return codes.view(torch.float8_e4m3fn).float()


def e4m3_code(scales: torch.Tensor) -> torch.Tensor:
    """The uint8 codes `[...]` of the positive values that are nearest to `scales` `[...]`."""
    return scales.clamp(2.0**-9, LARGEST_E4M3).to(torch.float8_e4m3fn).view(torch.uint8)


def e2m1_of(codes: torch.Tensor) -> torch.Tensor:
    """The float32 values `[...]` of uint8 codes `[...]`, whose fourth bit is the sign."""
    halves = (codes & 7).short() << 9 | (codes & 8).short() << 12
    return halves.view(torch.float16).float() * 2.0**14


def nearest_e2m1(values: torch.Tensor) -> torch.Tensor:
    """The E2M1 values `[...]` that are nearest to `values` `[...]`."""
    spacing = (values.abs() / 2).floor_().clamp_(0.5, 2)
    return (values / spacing).round_().mul_(spacing).clamp_(-E2M1[-1], E2M1[-1])


def e2m1_code(values: torch.Tensor) -> torch.Tensor:
    """The uint8 codes `[...]` of E2M1 `values` `[...]`."""
    halves = (values * 2.0**-14).half().view(torch.int16)
    return (halves >> 9 & 7 | halves >> 12 & 8).to(torch.uint8)


def cells(groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """8-bit codes `[rows, groups * group]` and their scales, for `[rows, groups, group]`.

    The codes refer to the scales as they are stored, which are rounded outwards.
    """
    low, width = cell_scales(groups.amin(2), groups.amax(2))
    codes = (groups - low[..., None]) * (256 / width.float().clamp(min=1e-30))[..., None]
    return codes.clamp_(0, 255).to(torch.uint8).flatten(1), torch.stack((low, width), 2)


def cell_scales(lowest: torch.Tensor, highest: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The float16 low and width, each `[...]`, that cover these ranges `[...]`."""
    low = _float16(lowest, -torch.inf)
    return low, _float16(highest - low, torch.inf)


def _float16(values: torch.Tensor, towards: float) -> torch.Tensor:
    near = values.half()
    is_inside = near < values if towards > 0 else near > values
    rounded = near.nextafter(near.new_tensor(towards)).where(is_inside, near)
    if not rounded.isfinite().all():
        raise ValueError("its values are too large for float16 scales")
    return rounded
