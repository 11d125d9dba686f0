"""Linear layers with an adapter, against the merged matrix."""

import copy

import pytest
import torch

from quant.adapted import AdaptedWeight
from quant.factored import FactoredWeight
from quant.kernels import RMSNorm, gated_linear, linear, linears
from quant.weights import Weight
from tests.tiny import error


def pair(base, rank):
    down, up = torch.randn(rank, base.inputs).bfloat16(), torch.randn(base.outputs, rank).bfloat16()
    merged = base.dense().float() + up.float() @ down.float()
    return AdaptedWeight(base, down, up), Weight(merged, base.bias)


@pytest.mark.parametrize("rows", [1, 7, 300])
@pytest.mark.parametrize("is_factored", [False, True])
def test_every_product_adds_the_adapter(backend, rows, is_factored):
    first = Weight(torch.randn(77 if not is_factored else 20, 77))
    bases = [Weight(torch.randn(n, first.outputs), torch.randn(n)) for n in (100, 100, 30)]
    bases = [FactoredWeight(first, base) for base in bases] if is_factored else bases
    ours, merged = zip(*map(pair, bases, (5, 32, 1)), strict=True)
    x, residual, norm = torch.randn(rows, 77), torch.randn(rows, 30), RMSNorm(torch.rand(77), 1e-6)

    found = [*linears(x, (ours[0], bases[1], ours[2]), norm), linear(x, ours[2], residual)]
    found += [gated_linear(x, *ours[:2], "silu", norm), linear(x, ours[0])]
    expected = [linears(x, [own], norm)[0] for own in (merged[0], bases[1], merged[2])]
    expected += [linear(x, merged[2], residual), gated_linear(x, *merged[:2], "silu", norm)]
    assert max(map(error, found, [*expected, linear(x, merged[0])])) < 1e-5
    assert torch.equal(linear(x, copy.deepcopy(ours[0])), linear(x, ours[0]))


def test_an_adapter_of_another_shape_is_refused():
    with pytest.raises(ValueError, match="does not fit"):
        AdaptedWeight(Weight(torch.randn(8, 16)), torch.randn(2, 16), torch.randn(9, 2))
