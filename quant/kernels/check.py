"""Checks the packed matmul against its reference, with helpers for other kernel checks."""

from collections.abc import Callable

import torch

from quant import native
from quant.weights import Weight


def product_error(weight: Weight, dtype: torch.dtype) -> float:
    """The worst relative error of a row, at a decode size and a prefill size."""
    inputs = seeded_normal(weight.data.device)(41, weight.inputs).to(dtype).split([1, 40])
    with native.use_backend(native.REFERENCE):
        expected = torch.cat([weight.multiply(x) for x in inputs])
    return worst_error(torch.cat([weight.multiply(x) for x in inputs]), expected)


def seeded_normal(device: torch.device) -> Callable[..., torch.Tensor]:
    """As `torch.randn`, without changing the user's random state."""
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, device="cpu").to(device)


def worst_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest relative error of a row of `[..., dim]`. NaN counts as a large one."""
    errors = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    return float(errors.nan_to_num(1e9, 1e9).max())
