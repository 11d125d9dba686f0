"""A matrix of integer codes, in the layout that `quant.kernels.operand` describes."""

import zlib
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from quant import native
from quant.grids import Grid
from quant.kernels import backends
from quant.kernels.operand import Operand, slabs, words_of
from quant.kernels.packed_linear import packed_linear, packed_linears, packed_rows
from quant.weights import PANEL_OUTPUTS, TILE_DTYPES, TILE_OUTPUTS, Matrix, Weight

# Gives some rows' codes `[n, groups * group]` and scales `[n, groups, 2 or 1]`.
Reader = Callable[[slice], tuple[torch.Tensor, torch.Tensor]]


class PackedWeight(Weight):
    """A quantized matrix, never held dense. `dtype` is the model's, and `bias` `[outputs]`.

    Set the attributes before the first use.

    Attributes:
        rotation: float32 `[inputs]`, if the codes multiply `rotate(x, rotation)` and not `x`.
        activation_bits: 8 or 16, what a native product rounds each group of its input to.
    """

    rotation: torch.Tensor | None = None
    activation_bits = 16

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
        self._unit = self.data.new_full((), grid.unit, dtype=torch.float32) if grid.unit else None
        self.tiled = native.backend_for(self.data) != native.REFERENCE
        for rows in slabs(*shape):
            codes, scales = (part.to(device) for part in read(rows))
            padding = -len(codes) % PANEL_OUTPUTS
            block = words_of(F.pad(codes, (0, 0, 0, padding)), grid.bits).view(
                -1, TILE_OUTPUTS, words
            )
            self.data[rows.start // TILE_OUTPUTS :][: len(block)] = block.mT
            block = F.pad(scales, (0, 0, 0, 0, 0, padding)).unflatten(0, (-1, PANEL_OUTPUTS))
            self.scales[rows.start // PANEL_OUTPUTS :][: len(block)] = block.movedim(1, 3)

    def tensors(self) -> list[torch.Tensor]:
        return [self.data, self.scales, *([] if self.rotation is None else [self.rotation])]

    def assign(self, dense: torch.Tensor) -> None:
        raise ValueError("packed weights cannot be overwritten; compress the new checkpoint")

    def dense(self) -> torch.Tensor:
        ids = torch.arange(self.outputs, device=self.data.device)
        parts = slabs(self.outputs, self.inputs)
        return torch.cat([self.reference_rows(ids[rows]).to(self.dtype) for rows in parts])

    @property
    def operand(self) -> Operand:
        grid, matrix = self.grid, (self.data, self.scales, self.outputs, self.inputs)
        return Operand(
            *matrix, grid.bits, grid.group, self._unit, float(grid.centre), grid.kind, self.rotation
        )

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        return packed_linear(x, self.operand, self.bias)

    def products(self, x: torch.Tensor, weights: Sequence[Weight]) -> list[torch.Tensor]:
        layers = [(own.operand, own.bias) for own in weights if type(own) is PackedWeight]
        is_plain = len(layers) == len(weights)
        return packed_linears(x, layers) if is_plain else super().products(x, weights)

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        if self.tiled and backends.backend_on(self.data.device) != backends.TRITON:
            return super().rows(ids)
        return self.reference_rows(ids)

    def reference_rows(self, ids: torch.Tensor) -> torch.Tensor:
        """`rows` where no native back end is in use."""
        return packed_rows(ids, self.operand, self.compute_dtype)

    def describe(self) -> Matrix:
        tiles, bias = native.span(self.data, torch.int32), native.span(self.bias)
        grid, kind = self.grid, len(TILE_DTYPES) + (self.grid.unit is not None) + self.grid.kind
        matrix = Matrix(tiles, bias, self.outputs, self.inputs, kind)
        matrix.scales = native.span(self.scales, self.scales.dtype)
        matrix.bits, matrix.group = grid.bits, grid.group
        matrix.unit, matrix.centre = grid.unit or 0, grid.centre
        matrix.rotation, matrix.activation_bits = native.span(self.rotation), self.activation_bits
        if self.rotation is not None:
            matrix.rotation_digest = zlib.crc32(self.rotation.detach().numpy().data) + 1
        return matrix
