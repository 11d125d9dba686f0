"""Checks the weights' kernels against their references, with helpers for other kernel checks."""

from collections.abc import Callable

import torch

from quant import native
from quant.kernels.grouped_linear import grouped_linear, route
from quant.kernels.operand import Operand
from quant.kernels.packed_linear import packed_linear, packed_rows

# Enough for a step, a block of drafts, a short prompt, and one that is dequantized.
ROW_COUNTS = (1, 20, 70, 260)


def product_error(matrix: Operand, dtype: torch.dtype) -> float:
    """The worst relative error of a row, in products of each size and in a lookup."""
    device = matrix.data.device
    x = seeded_normal(device)(sum(ROW_COUNTS), matrix.inputs).to(dtype)
    ids = torch.arange(0, matrix.outputs, max(1, matrix.outputs // 20), device=device)
    with native.use_backend(native.REFERENCE):
        products, rows = packed_linear(x, matrix, None), packed_rows(ids, matrix, dtype)
    actual = torch.cat([packed_linear(part, matrix, None) for part in x.split(ROW_COUNTS)])
    return max(worst_error(actual, products), worst_error(packed_rows(ids, matrix, dtype), rows))


def grouped_error(stack: Operand, experts: int, dtype: torch.dtype) -> float:
    """The worst relative error of a row, for one token and for a prompt."""
    normal, errors = seeded_normal(stack.data.device), []
    for tokens in (1, 17 * experts):
        x = normal(tokens, stack.inputs).to(dtype)
        # The reference takes a while for each expert, so only the last three are chosen.
        chosen = experts - 1 - (normal(tokens, 2) * 1000).long() % min(experts, 3)
        with native.use_backend(native.REFERENCE):
            expected = grouped_linear(x, stack, route(chosen, experts))
        errors.append(worst_error(grouped_linear(x, stack, route(chosen, experts)), expected))
    return max(errors)


def seeded_normal(device: torch.device) -> Callable[..., torch.Tensor]:
    """As `torch.randn`, without changing the user's random state."""
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, device="cpu").to(device)


def worst_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest relative error of a row of `[..., dim]`. NaN counts as a large one."""
    sizes = expected.float().norm(dim=-1).clamp(min=1e-30)
    errors = (actual.float() - expected.float()).norm(dim=-1) / sizes
    return float(errors.nan_to_num(1e9, 1e9).max())
