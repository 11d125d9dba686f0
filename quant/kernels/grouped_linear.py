"""Products of each token with its chosen experts' matrices. Triton's back end never syncs.

A pair is one token and one of its experts. Pairs are numbered token by token.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from quant.kernels import backends
from quant.kernels.operand import SCHEMA, Operand
from quant.kernels.rotation import rotated_input
from quant.kernels.tracing import opaque


class Routes(NamedTuple):
    """Both are int32.

    Attributes:
        order: `[pairs]`, the pairs sorted stably by their experts. Skipped ones come last.
        ends: `[experts]`, where each expert's pairs end in `order`.
    """

    order: torch.Tensor
    ends: torch.Tensor


def route(chosen: torch.Tensor, experts: int) -> Routes:
    """`chosen` is `[tokens, top_k]`. A pair whose id is no expert's is skipped."""
    return Routes(*_route(chosen.flatten(), experts))


def dense_stack(stack: torch.Tensor) -> Operand:
    """`stack` is `[experts, outputs, inputs]`, and is read in place."""
    return Operand(stack, None, stack.shape[0] * stack.shape[1], stack.shape[2])


def grouped_linear(
    x: torch.Tensor, stack: Operand, routes: Routes, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Each pair's product with its expert, `[pairs, outputs]`. A skipped pair's row is undefined.

    Args:
        x: `[tokens, inputs]`, or `[pairs, inputs]`. A dense stack must have its dtype.
        bias: `[experts, outputs]`.
    """
    if x.device != stack.data.device:
        raise ValueError(f"the input is on {x.device} and the experts on {stack.data.device}")
    if x.shape[1] != stack.inputs:
        raise ValueError(f"the input has {x.shape[1]} channels and the experts {stack.inputs}")
    if stack.scales is None and x.dtype != stack.data.dtype:
        raise ValueError(f"the input is {x.dtype} and the experts are {stack.data.dtype}")
    return _grouped_linear(rotated_input(x, stack.rotation), *routes, bias, *stack)


def _empty_routes(chosen: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    order = chosen.new_empty(chosen.shape, dtype=torch.int32)
    return order, order.new_empty(experts)


@opaque("(Tensor chosen, int experts) -> (Tensor, Tensor)", _empty_routes)
def _route(chosen: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    if backends.backend_on(chosen.device) == backends.TRITON:
        from quant.kernels.gpu.grouped_matmul import plan_routes

        plan_routes(chosen.contiguous(), *(routes := _empty_routes(chosen, experts))).run()
        return routes
    ids, order = chosen.where(chosen >= 0, experts).clamp(max=experts).sort(stable=True)
    every = torch.arange(experts, device=chosen.device)
    return order.int(), torch.searchsorted(ids, every, right=True).int()


def _empty_product(
    x: torch.Tensor, order: torch.Tensor, ends: torch.Tensor, bias: Any, *fields: Any
) -> torch.Tensor:
    return x.new_empty(order.shape[0], Operand(*fields).outputs // ends.shape[0])


@opaque(f"(Tensor x, Tensor order, Tensor ends, Tensor? bias, {SCHEMA}) -> Tensor", _empty_product)
def _grouped_linear(
    x: torch.Tensor, order: torch.Tensor, ends: torch.Tensor, bias: Any, *fields: Any
) -> torch.Tensor:
    stack, out = Operand(*fields), _empty_product(x, order, ends, bias, *fields)
    if not len(order):
        return out
    if backends.backend_on(x.device) == backends.TRITON:
        from quant.kernels.gpu.grouped_matmul import multiply

        multiply(x.contiguous(), stack, order, ends, bias, out)
        return out
    ids = torch.arange(stack.outputs, device=x.device).view(len(ends), -1)
    for expert, pairs in enumerate(order.long().tensor_split(ends.tolist())[:-1]):
        if len(pairs):
            own = F.linear(x[pairs // (len(order) // len(x))].float(), stack.decoded(ids[expert]))
            own *= stack.headroom(x.dtype)
            out[pairs] = (own if bias is None else own + bias[expert]).to(x.dtype)
    return out
