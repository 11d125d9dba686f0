"""A linear layer's weight, held in the layout that its device's kernel reads.

The CPU kernels read tiles of 16 outputs, each one a stream along the inputs. bfloat16 tiles are
`[input / 2][output][2]`, so that a shift and a mask widen a pair of inputs to float32; other
types are `[input][output]`. Inputs are padded to 16 and outputs to 64, with zeros.
"""

import ctypes
import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from quant import native

TILE_OUTPUTS = 16
INPUT_RUN = 16
PANEL_OUTPUTS = 64
# In the order of `WeightType` in csrc/cpu/api.h.
TILE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Matrix(ctypes.Structure):
    pass


Matrix._fields_ = (
    *((name, native.Span) for name in ("tiles", "bias")),
    *((name, ctypes.c_int64) for name in ("outputs", "inputs", "type")),
    ("scales", native.Span),
    *((name, ctypes.c_int64) for name in ("bits", "group")),
    *((name, ctypes.c_float) for name in ("unit", "centre")),
    *((name, ctypes.POINTER(Matrix)) for name in ("left", "exact")),
    ("right", native.Span),
    ("shortlist", ctypes.c_int64),
    ("rotation", native.Span),
    *((name, ctypes.c_int64) for name in ("rotation_digest", "activation_bits")),
    *((name, ctypes.POINTER(Matrix)) for name in ("first", "second", "down", "up")),
)

_native_rows = native.function(
    "accel_rows", ctypes.c_int64, ctypes.POINTER(Matrix), native.Span, native.Span
)


class Weight(native.HasDescriptor):
    """A matrix and its bias.

    Args:
        dense: `[outputs, inputs]`. Its dtype is kept, and it is what `dense()` returns.
        bias: `[outputs]`.
    """

    def __init__(self, dense: torch.Tensor, bias: torch.Tensor | None = None) -> None:
        self.outputs, self.inputs = dense.shape
        self.dtype = dense.dtype
        self.tiled = native.backend_for(dense) != native.REFERENCE
        compute_dtype = torch.float32 if dense.is_cpu else dense.dtype
        self.bias = None if bias is None else bias.detach().to(compute_dtype, copy=True)
        if not self.tiled:
            self.data = dense.detach().to(compute_dtype).contiguous()
            return
        if dense.dtype not in TILE_DTYPES:
            raise ValueError(f"weights of {dense.dtype} are not supported")
        pair = 2 if dense.dtype is torch.bfloat16 else 1
        outputs = self.outputs + -self.outputs % PANEL_OUTPUTS
        inputs = self.inputs + -self.inputs % INPUT_RUN
        shape = (outputs // TILE_OUTPUTS, inputs // pair, TILE_OUTPUTS, pair)
        self.data = dense.new_empty(shape)
        self.assign(dense)

    @torch.no_grad()
    def assign(self, dense: torch.Tensor) -> None:
        """Overwrites the matrix in place with `[outputs, inputs]` values, rounded to its dtype."""
        dense = dense.to(self.data.device, self.dtype)
        if not self.tiled:
            self.data.copy_(dense)
            return
        tiles, steps, _, pair = self.data.shape
        padding = (0, steps * pair - self.inputs, 0, tiles * TILE_OUTPUTS - self.outputs)
        padded = F.pad(dense, padding) if any(padding) else dense
        self.data.copy_(padded.reshape(tiles, TILE_OUTPUTS, steps, pair).transpose(1, 2))

    def dense(self) -> torch.Tensor:
        """The matrix as `[outputs, inputs]`."""
        if not self.tiled:
            return self.data.to(self.dtype)
        padded = self.data.transpose(1, 2).reshape(len(self.data) * TILE_OUTPUTS, -1)
        return padded[: self.outputs, : self.inputs].contiguous()

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        """Looks up the rows `ids` `[...]`, as `[..., inputs]` in the dtype of the activations."""
        if not self.tiled or (backend := native.cpu_backend()) == native.REFERENCE:
            return self.reference_rows(ids)
        wanted = ids.long().contiguous()
        out = ids.new_empty((*ids.shape, self.inputs), dtype=torch.float32)
        try:
            ids_span, out_span = native.span(wanted, torch.long), native.span(out)
            _native_rows(native.BACKEND_IDS[backend], self.descriptor, ids_span, out_span)
        except ValueError as error:
            if not len(wrong := wanted[(wanted < 0) | (wanted >= self.outputs)]):
                raise
            raise IndexError(f"token id {wrong[0]} is outside 0..{self.outputs - 1}") from error
        return out

    def reference_rows(self, ids: torch.Tensor) -> torch.Tensor:
        """`rows` in plain PyTorch."""
        return F.embedding(ids, self.dense()).float() if self.tiled else F.embedding(ids, self.data)

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        """`x @ matrix.T + bias` for `x` `[..., inputs]`, where no native back end is in use."""
        return F.linear(x, self.dense().float() if self.tiled else self.data, self.bias)

    def products(self, x: torch.Tensor, weights: Sequence["Weight"]) -> list[torch.Tensor]:
        """`multiply` by each of `weights`, of which this is the first. They may share work."""
        return [weight.multiply(x) for weight in weights]

    def tensors(self) -> list[torch.Tensor]:
        """All its tensors except the bias."""
        return [self.data]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    @functools.cached_property
    def descriptor(self) -> "ctypes._Pointer[Matrix]":
        return ctypes.pointer(self.describe())

    def describe(self) -> Matrix:
        tiles, bias = native.span(self.data, self.dtype), native.span(self.bias)
        return Matrix(tiles, bias, self.outputs, self.inputs, TILE_DTYPES.index(self.dtype))
