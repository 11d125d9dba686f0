"""Stored matrices whose products have gradients, for quantization-aware training.

A product always multiplies by what would be stored, and its gradients pass straight through the
rounding of scales and codes. Only the codes are held: both passes decode a slab of rows at a time.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from quant import bits, grids
from quant.grids import FLOAT4, Grid
from quant.methods import rrq

# The values that are decoded at a time. A CPU's should stay in its cache, and a GPU's fill it.
CPU_SLAB, GPU_SLAB = 1 << 21, 1 << 26
# The farthest that a latent weight goes past an outer level, as a share of half a level.
REACH = 0.98
# A dense matrix has gains for groups of this size, and counts its RMS as about so many levels.
DENSE_GROUP, DENSE_LEVELS = 32, 4

# A count of consecutive tokens, and the rows that they meet: all, or one expert's.
Run = tuple[int, range]


def straight_through(latent: torch.Tensor, rounded: torch.Tensor) -> torch.Tensor:
    """The values of `rounded` with the gradient of `latent`, which has the same shape."""
    return rounded.detach() + (latent - latent.detach())


class Factors:
    """A small tensor, such as a norm's weight. Each element is trained by a factor, so that one
    learning rate suits all."""

    def __init__(self, stored: torch.Tensor) -> None:
        self._start = stored
        self.gain = torch.zeros_like(stored, dtype=torch.float32).requires_grad_()

    def value(self) -> torch.Tensor:
        """Float32, rounded as it is stored."""
        latent = self._start * self.gain.exp()
        return straight_through(latent, latent.to(self._start.dtype).float())

    def stored(self) -> torch.Tensor:
        return self.value().detach().to(self._start.dtype)


class FrozenMatrix:
    """Passes gradients on to its input alone. `rows` gives `[n, inputs]` for ids `[n]`."""

    def __init__(self, rows: Callable[[torch.Tensor], torch.Tensor], outputs: int) -> None:
        self.rows, self.outputs = rows, outputs

    def product(self, x: torch.Tensor, runs: Sequence[Run], width: int | None) -> torch.Tensor:
        """`[tokens, rows of a run]` for `x` `[tokens, inputs]`. It has only one `width`."""

        def decoded(rows: slice) -> torch.Tensor:
            return self.rows(torch.arange(rows.start, rows.stop, device=x.device)).to(x.dtype)

        out: torch.Tensor = _Product.apply(x, runs, decoded, None, 0, None, None, None)
        return out


class TrainableMatrix:
    """Each value is its group's step times a level, plus the group's offset if it has one.

    Attributes:
        gains: the logarithm of a factor on each step, `[outputs, groups]`, and on each row's
            steps, `[outputs, 1]`. A format with offsets also has their shifts here.
        latent: `[outputs, groups * group]`, the levels before rounding, if they are trained.
    """

    latent: torch.Tensor | None = None

    def __init__(self, outputs: int, inputs: int, group: int, device: torch.device) -> None:
        self.outputs, self.inputs, self.group, self.device = outputs, inputs, group, device
        self.padded = inputs + -inputs % group
        shapes = {"group": (outputs, self.padded // group), "row": (outputs, 1)}
        self.gains = {
            name: torch.zeros(shape, device=device).requires_grad_()
            for name, shape in shapes.items()
        }

    def stored(self) -> dict[str, torch.Tensor]:
        """Its present tensors on the CPU, named as the format names them."""
        raise NotImplementedError

    def _levels(self, rows: slice, width: int | None, dtype: torch.dtype) -> torch.Tensor:
        """A new tensor `[n, padded]`."""
        raise NotImplementedError

    def _steps(self, width: int | None) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The steps and any offsets, each float32 `[outputs, groups]`, rounded as stored."""
        raise NotImplementedError

    def _round(self, rows: slice, latent: torch.Tensor) -> None:
        """Takes the levels nearest to `latent` `[n, padded]`, and holds that within the grid."""
        raise NotImplementedError

    def _stride(self, width: int | None) -> int:
        """The levels of the latent weights that make one level at this width."""
        return 1

    def _factors(self) -> torch.Tensor:
        return (self.gains["group"] + self.gains["row"]).exp()

    def _values(
        self, levels: torch.Tensor, step: torch.Tensor, offset: torch.Tensor | None
    ) -> torch.Tensor:
        """Overwrites `levels` `[n, groups, group]`. The others are `[n, groups, 1]`."""
        if offset is None:
            return levels.mul_(step.to(levels.dtype))
        return torch.addcmul(offset, levels, step).to(levels.dtype)

    def product(self, x: torch.Tensor, runs: Sequence[Run], width: int | None) -> torch.Tensor:
        """`[tokens, rows of a run]` for `x` `[tokens, inputs]`, at a nested format's `width`."""
        step, offset = self._steps(width)

        def levels(rows: slice) -> torch.Tensor:
            return self._levels(rows, width, x.dtype).unflatten(1, (-1, self.group))

        def decoded(rows: slice) -> torch.Tensor:
            shift = None if offset is None else offset[rows, :, None]
            return self._values(levels(rows), step[rows, :, None], shift).flatten(1)

        padded = F.pad(x, (0, self.padded - self.inputs)) if self.padded > self.inputs else x
        out: torch.Tensor = _Product.apply(
            padded, runs, decoded, levels, self._stride(width), step, offset, self.latent
        )
        return out

    @torch.no_grad()
    def train_weights(self) -> None:
        """Makes `latent`, at the levels, so that only a steady gradient changes a code.

        From the source's values, each step would move those near a border by a whole level.
        """
        self.latent = torch.empty(self.outputs, self.padded, device=self.device)
        for rows in self._slabs():
            self.latent[rows] = self._levels(rows, None, torch.float32)
        self.latent.requires_grad_()

    @torch.no_grad()
    def round(self) -> None:
        """Call this whenever `latent` has changed."""
        if self.latent is not None:
            for rows in self._slabs():
                self._round(rows, self.latent[rows])

    def _slabs(self) -> Iterator[slice]:
        return _slabs(range(self.outputs), self.padded, self.device)


class _Coded(TrainableMatrix):
    """Holds narrow codes two to a byte: a row's first half in the low bits, which unpacks fast."""

    def __init__(
        self, grid: Grid, codes: torch.Tensor, scales: torch.Tensor, inputs: int, device: Any
    ) -> None:
        super().__init__(len(codes), inputs, grid.group, device)
        self._grid, self._scales, self._is_narrow = grid, scales.to(device), grid.bits <= 4
        self._held = self._scales.new_empty(
            (self.outputs, self.padded >> self._is_narrow), dtype=torch.uint8
        )
        for rows in self._slabs():
            self._hold(rows, codes[rows].to(device))

    def _hold(self, rows: slice, codes: torch.Tensor) -> None:
        low, high = codes.chunk(2, 1)
        self._held[rows] = low.add(high, alpha=16) if self._is_narrow else codes

    def _codes(self, rows: slice) -> torch.Tensor:
        held = self._held[rows]
        return torch.cat((held & 15, held >> 4), 1) if self._is_narrow else held

    def _round(self, rows: slice, latent: torch.Tensor) -> None:
        centre, top = self._grid.centre, (1 << self._grid.bits) - 1
        latent.clamp_(-centre - REACH / 2, top - centre + REACH / 2)
        # Floats are cast to a signed type several times faster.
        self._hold(rows, (latent + (centre + 0.5)).short().to(torch.uint8))


class ScaledMatrix(_Coded):
    """Integers with a signed scale byte, from a `Scaled` format's `tensors`."""

    def __init__(
        self, grid: Grid, tensors: Mapping[str, torch.Tensor], inputs: int, device: torch.device
    ) -> None:
        codes = bits.unpack(tensors["weight"], grid.bits)
        super().__init__(grid, codes, tensors["weight_scales"], inputs, device)

    def _scale_codes(self, steps: torch.Tensor) -> torch.Tensor:
        return grids.signed_scale_code(steps / (self._grid.unit or 1.0))

    def _step_of(self, scales: torch.Tensor) -> torch.Tensor:
        return self._grid.step_and_zero(scales[..., None])[0]

    def _steps(self, width: int | None) -> tuple[torch.Tensor, None]:
        latent = self._step_of(self._scales) * self._factors()
        return straight_through(latent, self._step_of(self._scale_codes(latent.detach()))), None

    def _levels(self, rows: slice, width: int | None, dtype: torch.dtype) -> torch.Tensor:
        return (self._codes(rows) - int(self._grid.centre)).view(torch.int8).to(dtype)

    @torch.no_grad()
    def stored(self) -> dict[str, torch.Tensor]:
        tensors = {"weight_scales": self._scale_codes(self._steps(None)[0]).cpu()}
        if self.latent is not None:
            parts = [bits.pack(self._codes(rows), self._grid.bits).cpu() for rows in self._slabs()]
            tensors["weight"] = torch.cat(parts)
        return tensors


class Float4Matrix(ScaledMatrix):
    """NVFP4."""

    def _scale_codes(self, steps: torch.Tensor) -> torch.Tensor:
        return grids.e4m3_code(steps / (self._grid.unit or 1.0))

    def _levels(self, rows: slice, width: int | None, dtype: torch.dtype) -> torch.Tensor:
        return grids.e2m1_of(self._codes(rows)).to(dtype)

    def _round(self, rows: slice, latent: torch.Tensor) -> None:
        latent.clamp_(-grids.E2M1[-1] - 1, grids.E2M1[-1] + 1)
        self._hold(rows, grids.e2m1_code(grids.nearest_e2m1(latent)))


class NestedMatrix(_Coded):
    """RRQ, with as many planes as `tensors` has. All widths share the scales and latent weights."""

    def __init__(
        self, group: int, tensors: Mapping[str, torch.Tensor], inputs: int, device: torch.device
    ) -> None:
        planes = [tensors[name] for name in rrq.PLANE_NAMES if name in tensors]
        width = rrq.PLANE_BITS * len(planes)
        grid = Grid(width, group, centre=1 << width - 1)
        super().__init__(grid, rrq.joined(planes), tensors["weight_scales"], inputs, device)
        self.gains["shift"] = torch.zeros_like(self.gains["group"]).requires_grad_()

    def _low_and_span(self) -> tuple[torch.Tensor, torch.Tensor]:
        low, span = self._scales.float().unbind(2)
        wider = span * self._factors()
        # A gain stretches the range about its middle, and a shift moves the values about as far.
        low = low + (span - wider) / 2 + span / 4 * self.gains["shift"]
        return straight_through(low, low.half().float()), straight_through(wider, wider.half())

    def _stride(self, width: int | None) -> int:
        return 1 << self._grid.bits - (width or self._grid.bits)

    def _steps(self, width: int | None) -> tuple[torch.Tensor, torch.Tensor]:
        """Levels count from the middle, so that a 16-bit sum of their gradients cancels less."""
        low, span = self._low_and_span()
        step = span / (1 << (width or self._grid.bits))
        return step, low + (span + step) / 2

    def _levels(self, rows: slice, width: int | None, dtype: torch.dtype) -> torch.Tensor:
        width = width or self._grid.bits
        codes = self._codes(rows) >> self._grid.bits - width
        return (codes - (1 << width - 1)).view(torch.int8).to(dtype)

    @torch.no_grad()
    def stored(self) -> dict[str, torch.Tensor]:
        tensors = {"weight_scales": torch.stack(self._low_and_span(), 2).half().cpu()}
        if self.latent is not None:
            parts = (rrq.planes_of(self._codes(x).cpu(), self._grid.bits) for x in self._slabs())
            planes = map(torch.cat, zip(*parts, strict=True))
            tensors |= zip(rrq.PLANE_NAMES, planes, strict=False)
        return tensors


class DenseMatrix(TrainableMatrix):
    """A matrix `[outputs, inputs]` of floats, such as a low-rank factor. It keeps its dtype."""

    def __init__(self, weight: torch.Tensor, device: torch.device) -> None:
        super().__init__(len(weight), weight.shape[1], DENSE_GROUP, device)
        size = float(weight.float().square().mean().sqrt()) or 1.0
        # A power of two, which changes no value's digits.
        self._unit = 2.0 ** round(math.log2(size / DENSE_LEVELS))
        self._held = F.pad(weight.to(device), (0, self.padded - self.inputs)) / self._unit

    def _levels(self, rows: slice, width: int | None, dtype: torch.dtype) -> torch.Tensor:
        return self._held[rows].to(dtype, copy=True)

    def _steps(self, width: int | None) -> tuple[torch.Tensor, None]:
        return self._unit * self._factors(), None

    def _values(
        self, levels: torch.Tensor, step: torch.Tensor, offset: torch.Tensor | None
    ) -> torch.Tensor:
        return (levels * step).to(self._held.dtype).to(levels.dtype)

    def _round(self, rows: slice, latent: torch.Tensor) -> None:
        self._held[rows] = latent

    @torch.no_grad()
    def stored(self) -> dict[str, torch.Tensor]:
        levels = self._held.unflatten(1, (-1, self.group))
        values = self._values(levels, self._steps(None)[0][..., None], None)
        return {"weight": values.flatten(1)[:, : self.inputs].contiguous().cpu()}


def scaled_matrix(
    grid: Grid, tensors: Mapping[str, torch.Tensor], inputs: int, device: torch.device
) -> ScaledMatrix:
    return (Float4Matrix if grid.kind == FLOAT4 else ScaledMatrix)(grid, tensors, inputs, device)


def _slabs(rows: range, inputs: int, device: torch.device) -> Iterator[slice]:
    size = max(1, (CPU_SLAB if device.type == "cpu" else GPU_SLAB) // inputs)
    return (slice(first, min(first + size, rows.stop)) for first in rows[::size])


def _pieces(x: torch.Tensor, runs: Sequence[Run]) -> Iterator[tuple[slice, slice, slice]]:
    """Each piece's tokens, its rows of the matrix, and its columns of the result."""
    first = 0
    for count, own in runs:
        tokens, first = slice(first, first + count), first + count
        for rows in _slabs(own, x.shape[1], x.device):
            yield tokens, rows, slice(rows.start - own.start, rows.stop - own.start)


class _Product(torch.autograd.Function):
    """Autograd's own product would keep the decoded matrix until the backward pass."""

    @staticmethod
    def forward(
        context: Any,
        x: torch.Tensor,
        runs: Sequence[Run],
        decoded: Callable[[slice], torch.Tensor],
        levels: Callable[[slice], torch.Tensor] | None,
        stride: int,
        step: torch.Tensor | None,
        offset: torch.Tensor | None,
        latent: torch.Tensor | None,
    ) -> torch.Tensor:
        context.save_for_backward(x, step, offset, latent)
        context.others = runs, decoded, levels, stride
        out = x.new_empty(len(x), len(runs[0][1]))
        for tokens, rows, columns in _pieces(x, runs):
            out[tokens, columns] = x[tokens] @ decoded(rows).T
        return out

    @staticmethod
    def backward(context: Any, of_out: torch.Tensor) -> Any:
        x, step, *_ = saved = context.saved_tensors
        runs, decoded, levels, stride = context.others
        of_x, of_step, of_offset, of_latent = (
            None if own is None else torch.zeros_like(own) for own in saved
        )
        assert of_x is not None
        for tokens, rows, columns in _pieces(x, runs):
            part = of_out[tokens, columns].contiguous()
            of_x[tokens].addmm_(part, decoded(rows))
            if of_step is None:
                continue
            of_values = (part.T @ x[tokens]).unflatten(1, (step.shape[1], -1))
            of_step[rows] = levels(rows).mul_(of_values).sum(2)
            if of_offset is not None:
                of_offset[rows] = of_values.sum(2)
            if of_latent is not None:
                of_latent[rows] = of_values.mul_((step[rows, :, None] / stride).to(x)).flatten(1)
        return of_x, None, None, None, None, of_step, of_offset, of_latent
