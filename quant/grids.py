"""Quantization grids: how integer codes map to values. Each group of a row has its own scales."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

GROUP = 64
# Puts a scale code's 4 bits of exponent and 4 of mantissa into a float32, from 1 to 63,488.
SCALE_SHIFT, SCALE_BIAS = 19, 127 << 23
LARGEST_SCALE = 63488


class Grid(NamedTuple):
    """Without a `unit`, a group has a float16 `low` and `width`, and a code names a cell's middle:
    `low + width * (code + 0.5) / 2**bits`. Dropping a code's low bits then gives a coarser grid.

    With one, a group has a scale code of one byte: `unit * scale * (code - centre)`.
    """

    bits: int
    group: int = GROUP
    unit: float | None = None
    centre: float = 0.0

    def step_and_zero(self, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each `[rows, groups]`, for `scales` `[rows, groups, 2 or 1]`. Zero is code 0's value."""
        if self.unit is None:
            step = scales[..., 1].float() / (1 << self.bits)
            return step, scales[..., 0].float() + step / 2
        step = scale_of(scales[..., 0]) * self.unit
        return step, -self.centre * step

    def decode(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """Float32 `[rows, groups * group]`, from `codes` of that shape and their `scales`."""
        step, zero = (part[..., None] for part in self.step_and_zero(scales))
        return torch.addcmul(zero, codes.unflatten(1, (-1, self.group)).float(), step).flatten(1)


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


def cells(groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """8-bit codes `[rows, groups * group]` and their scales, for `[rows, groups, group]`.

    The codes refer to the scales as they are stored, which are rounded outwards.
    """
    low = _float16(groups.amin(2), -torch.inf)
    width = _float16(groups.amax(2) - low, torch.inf)
    codes = (groups - low[..., None]) * (256 / width.float().clamp(min=1e-30))[..., None]
    return codes.clamp_(0, 255).to(torch.uint8).flatten(1), torch.stack((low, width), 2)


def _float16(values: torch.Tensor, towards: float) -> torch.Tensor:
    near = values.half()
    is_inside = near < values if towards > 0 else near > values
    rounded = near.nextafter(near.new_tensor(towards)).where(is_inside, near)
    if not rounded.isfinite().all():
        raise ValueError("its values are too large for float16 scales")
    return rounded
