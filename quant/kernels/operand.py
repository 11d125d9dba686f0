"""A matrix as plain tensors and numbers, and the layout of its codes, which all kernels read.

`data` is int32 `[tiles, runs * bits / 2, 16]`: a tile has 16 outputs, and a run 16 inputs. A word
holds one output's even inputs in its low half and the odd ones in its high half, so that a shift
and a mask give a pair of 16-bit codes. A 6-bit code that does not fit continues in the same half of
the next word. With 3 bits, 32 inputs are four words of 4-bit codes, of which three are stored: the
top bit of a nibble in word k is bit k of the same nibble in the fourth.

`scales` is `[panels, groups, 2 or 1, 64]`. Outputs are padded to a panel of 64.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from quant import bits
from quant.grids import GROUP, UNSIGNED, Grid
from quant.weights import INPUT_RUN, PANEL_OUTPUTS, TILE_OUTPUTS

# Packing and the reference process about this many values at a time.
SLAB_VALUES = 1 << 22
_NIBBLES = 8
# The fields of an `Operand`, as arguments of a custom operator.
SCHEMA = (
    "Tensor data, Tensor? scales, int outputs, int inputs, "
    "int bits, int group, Tensor? unit, float centre, int kind, Tensor? rotation"
)
# A rotated block's sum can outgrow float16. With this, its inputs' scaled sizes may add up to
# 181 times the largest float16, and what underflows is under 1e-6.
FLOAT16_HEADROOM = 32.0


def headroom_for(dtype: torch.dtype) -> float:
    return FLOAT16_HEADROOM if dtype is torch.float16 else 1.0


class Operand(NamedTuple):
    """`bits` to `kind` are a `Grid`'s fields. Without `scales`, it is a dense stack of experts.

    Such a stack's `data` is `[experts, outputs, inputs]`, with any strides. A packed stack is one
    matrix, with each expert's rows after those before. In both, `outputs` counts all the rows.

    Attributes:
        unit: a float32 scalar. torch.compile would compile a layer again for each new number.
        rotation: float32 `[inputs]`, if the codes multiply a rotated input.
    """

    data: torch.Tensor
    scales: torch.Tensor | None
    outputs: int
    inputs: int
    bits: int = 0
    group: int = GROUP
    unit: torch.Tensor | None = None
    centre: float = 0.0
    kind: int = UNSIGNED
    rotation: torch.Tensor | None = None

    def headroom(self, dtype: torch.dtype) -> float:
        """What `rotated_input` has divided a product's input by."""
        return 1.0 if self.rotation is None else headroom_for(dtype)

    def decoded(self, ids: torch.Tensor) -> torch.Tensor:
        """The rows `ids` `[n]` as float32 `[n, inputs]`, still rotated, in plain PyTorch."""
        if self.scales is None:
            return self.data[ids // self.data.shape[1], ids % self.data.shape[1]].float()
        codes = _codes_of(self.data[ids // TILE_OUTPUTS, :, ids % TILE_OUTPUTS], self.bits)
        scales = self.scales[ids // PANEL_OUTPUTS, :, :, ids % PANEL_OUTPUTS]
        grid = Grid(self.bits, self.group, None if self.unit is None else 1, self.centre, self.kind)
        rows = grid.decode(codes, scales)[:, : self.inputs]
        return rows if self.unit is None else rows * self.unit


def slabs(outputs: int, inputs: int) -> Iterator[slice]:
    """Splits a matrix's rows into slices of whole panels."""
    step = max(1, SLAB_VALUES // (inputs * PANEL_OUTPUTS)) * PANEL_OUTPUTS
    return (slice(first, min(first + step, outputs)) for first in range(0, outputs, step))


def words_of(codes: torch.Tensor, width: int) -> torch.Tensor:
    """Int32 `[n, inputs * width / 32]`, from uint8 `codes` `[n, inputs]` of `width` bits."""
    if width == 3:
        *firsts, last = codes.unflatten(1, (-1, 4, _NIBBLES)).unbind(2)
        codes = torch.stack([x | (last >> k & 1) << 3 for k, x in enumerate(firsts)], 2).flatten(1)
    if width in (3, 4):
        # A load spends its time here, and whole words move several times faster than bytes.
        fours = codes.contiguous().view(torch.int32)
        fours = fours | fours >> 12
        fours = fours & 0xFF | (fours & 0xFF00) << 8
        return fours[:, 0::2] | fours[:, 1::2] << 8
    if width == 8:
        fours = codes.contiguous().view(torch.int32)
        swapped = (fours ^ fours >> 8) & 0xFF00
        return fours ^ swapped ^ swapped << 8
    halves = bits.pack(codes.unflatten(1, (-1, INPUT_RUN // 2, 2)).mT, width)
    return halves.unflatten(3, (-1, 2)).transpose(2, 3).flatten(1).view(torch.int32)


def _codes_of(words: torch.Tensor, width: int) -> torch.Tensor:
    if width not in (3, 4):
        runs = words.contiguous().view(torch.uint8).unflatten(1, (-1, width // 2, 2, 2))
        return bits.unpack(runs.transpose(2, 3).flatten(3), width).mT.flatten(1)
    halves = words.contiguous().view(torch.uint8).unflatten(1, (-1, 2, 2))
    nibbles = bits.unpack(halves, 4).mT.flatten(1)
    if width == 4:
        return nibbles
    a, b, c = nibbles.unflatten(1, (-1, 3, _NIBBLES)).unbind(2)
    last = a >> 3 | b >> 3 << 1 | c >> 3 << 2
    return torch.stack((a & 7, b & 7, c & 7, last), 2).flatten(1)
