import copy
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from kvcache.kernels import Decoder, decode_layer
from kvcache.layer import LayerSpec
from quant import native
from quant.kernels import RMSNorm
from tests.kernels.test_linear import random_weight
from tests.pages import Paged

HIDDEN, DIM, INNER = 50, 48, 70


def random_decoder(head_norms):
    def norm(size):
        return RMSNorm(torch.randn(size), 1e-5)

    sizes = [(6 * DIM, HIDDEN), (2 * DIM, HIDDEN), (2 * DIM, HIDDEN), (HIDDEN, 6 * DIM)]
    sizes += [(INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)]
    heads = [norm(DIM) if head_norms else None for _ in range(2)]
    matrices = [random_weight(*size) for size in sizes]
    return Decoder(norm(HIDDEN), *heads, norm(HIDDEN), *matrices, "silu", 0.1)


def step(decoder, counts=(3, 0, 1), inputs=None):
    torch.manual_seed(1)
    paged = Paged(LayerSpec(2, DIM), 3, 200)
    paged.append([100, 5, 0])
    x, angles = torch.randn(4, HIDDEN), torch.randn(4, DIM // 2).repeat(1, 2)
    return decode_layer(
        decoder, paged.layer, paged.batch(counts), x, angles.cos(), angles.sin(), inputs
    )


@pytest.mark.parametrize("head_norms", [False, True])
def test_one_call_equals_the_separate_operators(native_backend, head_norms):
    decoder = random_decoder(head_norms)
    out = step(decoder)
    assert torch.equal(step(copy.deepcopy(decoder)), out)
    with native.use_backend(native.REFERENCE):
        assert_close(out, step(decoder), atol=1e-4, rtol=0)


def test_the_operators_checks_reach_the_caller(native_backend):
    decoder = random_decoder(False)
    with pytest.raises(ValueError, match="keys has"):
        step(decoder, counts=(3, 3, 3))
    with pytest.raises(ValueError, match="one size"):
        step(replace(decoder, up=random_weight(8, HIDDEN)))


def test_the_inputs_for_a_policy_equal_the_references(native_backend):
    decoder, width = random_decoder(True), HIDDEN + (6 + 2 + 2) * DIM
    actual, expected = torch.full((2, 4, width), torch.nan)
    step(decoder, inputs=actual)
    with native.use_backend(native.REFERENCE):
        step(decoder, inputs=expected)
    assert_close(actual, expected, atol=1e-4, rtol=0)
