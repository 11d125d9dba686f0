"""Products with a matrix of two factors, against the same products with the whole matrix."""

import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from quant.factored import FactoredWeight
from quant.kernels import RMSNorm, gated_linear, linear, linears
from quant.weights import Weight
from tests.kernels.test_decoder import random_decoder, step
from tests.kernels.test_packed import SCALED, assert_near, packed_and_dense

RANK = 64
every_format = pytest.mark.parametrize("grid", [None, SCALED["int4"]], ids=["bfloat16", "int4"])


def factor(grid, outputs, inputs):
    if grid:
        return packed_and_dense(grid, outputs, inputs)
    dense = (torch.randn(outputs, inputs) / inputs**0.5).bfloat16()
    return Weight(dense, torch.randn(outputs) / 10), dense.float()


def siblings(grid, inputs, *outputs):
    """Matrices that share a first factor, and the whole ones that they stand for."""
    (first, right), seconds = factor(grid, RANK, inputs), [factor(grid, n, RANK) for n in outputs]
    first.bias = None
    factored = [FactoredWeight(first, own, own is seconds[0][0]) for own, _ in seconds]
    return factored, [Weight(left @ right, own.bias) for own, left in seconds]


@every_format
def test_norms_biases_gates_and_residuals_go_with_it(backend, grid):
    (ours, whole), norm = siblings(grid, 77, 100, 100, 30), RMSNorm(torch.randn(77), 1e-5)
    for rows in (0, 1, 19):
        x, residual = torch.randn(rows, 77), torch.randn(rows, 100) / 10
        for actual, expected in zip(linears(x, ours, norm), linears(x, whole, norm), strict=True):
            assert_near(actual, expected, 3e-4)
        assert_near(linear(x, ours[0], residual), linear(x, whole[0], residual), 3e-4)
        assert_near(*(gated_linear(x, *own[:2], "silu", norm) for own in (ours, whole)), 3e-4)
    assert_close(ours[1].dense().float(), whole[1].dense(), rtol=1e-2, atol=1e-5)
    assert sum(own.nbytes for own in ours) == ours[0].first.nbytes + sum(
        own.second.nbytes for own in ours
    )


@every_format
@pytest.mark.parametrize("activation_bits", [8, 16])
def test_a_tokens_result_does_not_depend_on_its_block(native_backend, grid, activation_bits):
    (gate, up), x = siblings(grid, 96, 70, 70)[0], torch.randn(70, 96)
    for part in (gate.first, gate.second, up.second):
        part.activation_bits = activation_bits
    whole = gated_linear(x, gate, up, "silu")
    for width in (1, 5, 33):
        parts = [gated_linear(own, gate, up, "silu") for own in x.split(width)]
        assert torch.equal(torch.cat(parts), whole)


def test_it_runs_in_the_fused_layer(native_backend):
    decoder, ours, whole = random_decoder(False), {}, {}
    for names in (("query", "key", "value"), ("output",), ("gate", "up"), ("down",)):
        stock = [getattr(decoder, name) for name in names]
        made = siblings(None, stock[0].inputs, *(own.outputs for own in stock))
        for found, matrices in zip((ours, whole), made, strict=True):
            found.update(zip(names, matrices, strict=True))
    out = step(factored := replace(decoder, **ours))
    assert_near(out, step(replace(decoder, **whole)), 1e-3)
    assert torch.equal(step(copy.deepcopy(factored)), out)


def test_joined_projections_must_share_their_first_factor(backend):
    ours, whole = siblings(None, 77, 100, 100)
    for other in (whole[1], siblings(None, 77, 100)[0][0]):
        with pytest.raises(ValueError, match="differ in their first factor"):
            linears(torch.randn(1, 77), [ours[0], other])


def test_siblings_that_are_called_in_turn_share_a_product_while_it_holds():
    (query, key), x = siblings(None, 77, 100, 30)[0], torch.randn(3, 77)
    product = mock.Mock(side_effect=linear)
    assert query.thin(x, product) is key.thin(x, product)
    assert product.call_count == 1
    assert torch.equal(key.thin(x.mul_(2), product), linear(x, key.first))
    with torch.inference_mode():
        query.thin(x := x.clone(), product)
        assert torch.equal(query.thin(x.mul_(2), product), linear(x, key.first))
