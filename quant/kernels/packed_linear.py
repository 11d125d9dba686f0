"""Products with a packed matrix and lookups of its rows, where no native back end is in use."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from quant.kernels import backends
from quant.kernels.operand import SCHEMA, Operand, slabs
from quant.kernels.rotation import mixed, rotated_input
from quant.kernels.tracing import opaque


def packed_linear(x: torch.Tensor, matrix: Operand, bias: torch.Tensor | None) -> torch.Tensor:
    """`x @ matrix.T + bias` in the dtype of `x` `[..., inputs]`, for `bias` `[outputs]`."""
    return packed_linears(x, [(matrix, bias)])[0]


def packed_linears(
    x: torch.Tensor, layers: Sequence[tuple[Operand, torch.Tensor | None]]
) -> list[torch.Tensor]:
    """`packed_linear` for each matrix and bias. Neighbours with one rotation share its work."""
    outs, rotation, rows = [], None, None
    for matrix, bias in layers:
        if x.device != matrix.data.device:
            raise ValueError(f"the input is on {x.device} and the weight on {matrix.data.device}")
        if rows is None or matrix.rotation is not rotation:
            rotation = matrix.rotation
            rows = rotated_input(x.reshape(-1, matrix.inputs), rotation)
        outs.append(_packed_linear(rows, bias, *matrix).view(*x.shape[:-1], matrix.outputs))
    return outs


def packed_rows(ids: torch.Tensor, matrix: Operand, dtype: torch.dtype) -> torch.Tensor:
    """The rows `ids` `[...]` as `[..., inputs]`.

    An error for an id outside the matrix would take a sync, so Triton gives a row of NaN.
    """
    if ids.device != matrix.data.device:
        raise ValueError(f"the ids are on {ids.device} and the weight on {matrix.data.device}")
    return _packed_rows(ids.flatten(), dtype, *matrix).view(*ids.shape, matrix.inputs)


@opaque(
    f"(Tensor x, Tensor? bias, {SCHEMA}) -> Tensor",
    lambda x, bias, *fields: x.new_empty(x.shape[0], Operand(*fields).outputs),
)
def _packed_linear(x: torch.Tensor, bias: torch.Tensor | None, *fields: Any) -> torch.Tensor:
    matrix = Operand(*fields)
    if backends.backend_on(x.device) == backends.TRITON:
        from quant.kernels.gpu.packed_matmul import multiply

        return multiply(x.contiguous(), matrix, bias)
    ids = torch.arange(matrix.outputs, device=x.device)
    parts = (matrix.decoded(ids[slab]) for slab in slabs(matrix.outputs, matrix.inputs))
    out = torch.cat([F.linear(x.float(), part) for part in parts], 1) * matrix.headroom(x.dtype)
    return (out if bias is None else out + bias).to(x.dtype)


@opaque(
    f"(Tensor ids, ScalarType dtype, {SCHEMA}) -> Tensor",
    lambda ids, dtype, *fields: ids.new_empty(ids.shape[0], Operand(*fields).inputs, dtype=dtype),
)
def _packed_rows(ids: torch.Tensor, dtype: torch.dtype, *fields: Any) -> torch.Tensor:
    matrix = Operand(*fields)
    if backends.backend_on(ids.device) != backends.TRITON:
        rows, rotation = matrix.decoded(ids), matrix.rotation
        return (rows if rotation is None else mixed(rows) * rotation).to(dtype).contiguous()
    from quant.kernels.gpu.packed_matmul import plan_rows

    out = ids.new_empty(len(ids), matrix.inputs, dtype=dtype)
    plan_rows(matrix, ids.contiguous(), out).run()
    return out
