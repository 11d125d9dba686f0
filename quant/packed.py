"""A matrix of integer codes, in the one layout that the CPU's and the GPU's kernels read.

`data` is int32 `[tiles, runs * bits / 2, 16]`: a tile has 16 outputs, and a run 16 inputs. A word
holds one output's even inputs in its low half and the odd ones in its high half, so that a shift
and a mask give a pair of 16-bit codes. A 6-bit code that does not fit continues in the same half of
the next word. `scales` is `[panels, groups, 2 or 1, 64]`. Outputs are padded to a panel of 64.
"""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

from quant import bits, native
from quant.grids import Grid
from quant.kernels import backends
from quant.weights import INPUT_RUN, PANEL_OUTPUTS, TILE_DTYPES, TILE_OUTPUTS, Matrix, Weight

# Packing and the reference process about this many values at a time.
SLAB_VALUES = 1 << 22

# Gives some rows' codes `[n, groups * group]` and scales `[n, groups, 2 or 1]`.
Reader = Callable[[slice], tuple[torch.Tensor, torch.Tensor]]


def slabs(outputs: int, inputs: int) -> Iterator[slice]:
    """Splits a matrix's rows into slices of whole panels."""
    step = max(1, SLAB_VALUES // (inputs * PANEL_OUTPUTS)) * PANEL_OUTPUTS
    return (slice(first, min(first + step, outputs)) for first in range(0, outputs, step))


class PackedWeight(Weight):
    """A quantized matrix, never held dense. `dtype` is the model's, and `bias` `[outputs]`."""

    def __init__(
        self,
        grid: Grid,
        shape: tuple[int, int],
        read: Reader,
        device: torch.device,
        dtype: torch.dtype,
        bias: torch.Tensor | None = None,
    ) -> None:
        self.grid, (self.outputs, self.inputs), self.dtype = grid, shape, dtype
        self.compute_dtype = torch.float32 if device.type == "cpu" else dtype
        self.bias = (
            None if bias is None else bias.detach().to(device, self.compute_dtype, copy=True)
        )
        panels, groups = -(-self.outputs // PANEL_OUTPUTS), -(-self.inputs // grid.group)
        tiles, words = panels * PANEL_OUTPUTS // TILE_OUTPUTS, groups * grid.group * grid.bits // 32
        self.data = torch.empty(tiles, words, TILE_OUTPUTS, dtype=torch.int32, device=device)
        parts, kind = (2, torch.float16) if grid.unit is None else (1, torch.uint8)
        self.scales = self.data.new_empty((panels, groups, parts, PANEL_OUTPUTS), dtype=kind)
        self.tiled = native.backend_for(self.data) != native.REFERENCE
        for rows in slabs(*shape):
            codes, scales = (part.to(device) for part in read(rows))
            padding = -len(codes) % PANEL_OUTPUTS
            block = _words(F.pad(codes, (0, 0, 0, padding)), grid.bits).view(
                -1, TILE_OUTPUTS, words
            )
            self.data[rows.start // TILE_OUTPUTS :][: len(block)] = block.mT
            block = F.pad(scales, (0, 0, 0, 0, 0, padding)).unflatten(0, (-1, PANEL_OUTPUTS))
            self.scales[rows.start // PANEL_OUTPUTS :][: len(block)] = block.movedim(1, 3)

    def tensors(self) -> list[torch.Tensor]:
        return [self.data, self.scales]

    def assign(self, dense: torch.Tensor) -> None:
        raise ValueError("packed weights cannot be overwritten; compress the new checkpoint")

    def dense(self) -> torch.Tensor:
        ids = torch.arange(self.outputs, device=self.data.device)
        parts = slabs(self.outputs, self.inputs)
        return torch.cat([self.reference_rows(ids[rows]).to(self.dtype) for rows in parts])

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, self.inputs)
        if backends.backend_on(x.device) == backends.TRITON:
            from quant.kernels.gpu.packed_matmul import multiply

            out = multiply(rows, self)
        else:
            ids = torch.arange(self.outputs, device=x.device)
            parts = (self._decoded(ids[slab]) for slab in slabs(self.outputs, self.inputs))
            out = torch.cat([F.linear(rows.float(), part) for part in parts], 1).to(x.dtype)
        return (out if self.bias is None else out + self.bias).view(*x.shape[:-1], self.outputs)

    def reference_rows(self, ids: torch.Tensor) -> torch.Tensor:
        return self._decoded(ids.flatten()).view(*ids.shape, self.inputs).to(self.compute_dtype)

    def _decoded(self, ids: torch.Tensor) -> torch.Tensor:
        codes = _codes(self.data[ids // TILE_OUTPUTS, :, ids % TILE_OUTPUTS], self.grid.bits)
        scales = self.scales[ids // PANEL_OUTPUTS, :, :, ids % PANEL_OUTPUTS]
        return self.grid.decode(codes, scales)[:, : self.inputs]

    def describe(self) -> Matrix:
        tiles, bias = native.span(self.data, torch.int32), native.span(self.bias)
        grid, kind = self.grid, len(TILE_DTYPES) + (self.grid.unit is not None)
        matrix = Matrix(tiles, bias, self.outputs, self.inputs, kind)
        matrix.scales = native.span(self.scales, self.scales.dtype)
        matrix.bits, matrix.group = grid.bits, grid.group
        matrix.unit, matrix.centre = grid.unit or 0, grid.centre
        return matrix


def _words(codes: torch.Tensor, width: int) -> torch.Tensor:
    halves = bits.pack(codes.unflatten(1, (-1, INPUT_RUN // 2, 2)).mT, width)
    return halves.unflatten(3, (-1, 2)).transpose(2, 3).flatten(1).view(torch.int32)


def _codes(words: torch.Tensor, width: int) -> torch.Tensor:
    runs = words.contiguous().view(torch.uint8).unflatten(1, (-1, width // 2, 2, 2))
    return bits.unpack(runs.transpose(2, 3).flatten(3), width).mT.flatten(1)
