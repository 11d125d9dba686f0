"""Linear layers, with the norm before them and the gate or residual after them in the same call.

On a CPU, activations and sums are float32 whatever the weights' dtype. In the native back ends a
row's result does not depend on the batch size. With packed weights, they round each group of
activations to the weight's `activation_bits`.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from quant import native
from quant.factored import FactoredWeight, second_factors
from quant.kernels import backends
from quant.kernels.norm import Norm, RMSNorm, rms_norm
from quant.weights import Matrix, Weight

GATES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}
GATE_IDS = {None: 0, "silu": 1, "gelu_tanh": 2}


class Projection(ctypes.Structure):
    _fields_ = (("matrix", ctypes.POINTER(Matrix)), ("out", native.Span))


_Projections = Projection * 3
_native_linear = native.function(
    "accel_linear",
    ctypes.c_int64,
    native.Span,
    ctypes.POINTER(Norm),
    ctypes.POINTER(Projection),
    ctypes.c_int64,
    ctypes.c_int64,
    native.Span,
)

_native_product = native.function(
    "accel_product", ctypes.c_int64, ctypes.POINTER(Matrix), *[ctypes.c_void_p, ctypes.c_int64] * 2
)


def linear(x: torch.Tensor, weight: Weight, residual: torch.Tensor | None = None) -> torch.Tensor:
    """`residual + x @ weight.T + bias`, for `x` `[..., inputs]` and `residual` `[..., outputs]`."""
    if isinstance(weight, FactoredWeight):
        return linear(weight.thin(x, linear), weight.second, residual)
    # A stock forward calls this for each of its matrices, so the usual case takes a short way.
    is_usual = residual is None and weight.tiled and x.dtype is torch.float32 and x.is_cpu
    if is_usual and (backend := backends.native_id()) is not None and x.is_contiguous():
        *leading, inputs = x.shape
        if inputs == weight.inputs:
            out = x.new_empty((*leading, weight.outputs))
            _native_product(
                backend, weight.descriptor, x.data_ptr(), x.nbytes, out.data_ptr(), out.nbytes
            )
            return out
    return _project(x, (weight,), None, None, residual)[0]


def linears(
    x: torch.Tensor, weights: Sequence[Weight], norm: RMSNorm | None = None
) -> list[torch.Tensor]:
    """Up to three projections of `norm(x)`, for `x` `[..., inputs]`."""
    return _project(x, weights, norm, None, None)


def gated_linear(
    x: torch.Tensor, gate: Weight, up: Weight, activation: str, norm: RMSNorm | None = None
) -> torch.Tensor:
    """`activation(gate(y)) * up(y)` with `y = norm(x)`, for `x` `[..., inputs]`."""
    return _project(x, (gate, up), norm, activation, None)[0]


def _project(
    x: torch.Tensor,
    weights: Sequence[Weight],
    norm: RMSNorm | None,
    activation: str | None,
    residual: torch.Tensor | None,
) -> list[torch.Tensor]:
    *leading, inputs = x.shape
    if inputs != weights[0].inputs:
        raise ValueError(f"the input has {inputs} channels and the weight {weights[0].inputs}")
    is_tiled = all(weight.tiled for weight in weights)
    if not is_tiled or (backend := backends.backend_on(x.device)) not in native.NATIVE_BACKENDS:
        # The reference, which GPUs use too: each weight does its own product.
        x = x if norm is None else rms_norm(x, norm) if x.is_cuda else norm.reference(x)
        if isinstance(leader := weights[0], FactoredWeight):
            x, weights = leader.first.multiply(x), second_factors(weights, leader.first)
        outs = weights[0].products(x, weights)
        if activation:
            outs = [GATES[activation](outs[0]) * outs[1]]
        return outs if residual is None else [residual + outs[0]]

    x = x.contiguous()
    residual = None if residual is None else residual.contiguous()
    outs = []
    projections = _Projections()
    for index, weight in enumerate(weights):
        out = None
        if index == 0 or activation is None:
            outs.append(out := x.new_empty((*leading, weight.outputs)))
        projections[index] = Projection(weight.descriptor, native.span(out))
    _native_linear(
        native.BACKEND_IDS[backend],
        native.span(x),
        norm and norm.descriptor(),
        projections,
        len(weights),
        GATE_IDS[activation],
        native.span(residual),
    )
    return outs
