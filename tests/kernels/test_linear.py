import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from quant.kernels import RMSNorm, gated_linear, linear, linears, rope_
from quant.kernels.checksum import checksum
from quant.weights import TILE_DTYPES, Weight


def random_weight(outputs, inputs, dtype=torch.bfloat16, bias=True):
    dense = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    return Weight(dense, torch.randn(outputs) if bias else None)


def product(x, weight):
    return F.linear(x.double(), weight.dense().double()).float() + (
        0 if weight.bias is None else weight.bias
    )


@pytest.mark.parametrize("dtype", TILE_DTYPES)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (64, 16), (100, 77), (333, 592)])
def test_linear_matches_the_dense_product(backend, dtype, outputs, inputs):
    weight = random_weight(outputs, inputs, dtype)
    for rows in (*range(18), 25, 49, 300):
        x, residual = torch.randn(rows, inputs), torch.randn(rows, outputs)
        expected = residual + product(x, weight)
        assert_close(linear(x, weight, residual), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_joined_projections_share_one_norm(backend, offset):
    weights = [random_weight(outputs, 70, bias=outputs > 50) for outputs in (130, 20, 64)]
    x, gains = 5 * torch.randn(2, 3, 70), torch.randn(70)
    normed = F.rms_norm(x, (70,), offset + gains, 1e-5)
    outs = linears(x, weights, RMSNorm(gains, 1e-5, offset))
    assert_close(outs, [product(normed, weight) for weight in weights])


@pytest.mark.parametrize(
    ("name", "function"), [("silu", F.silu), ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh"))]
)
@pytest.mark.parametrize("size", [1, 1000])
def test_gates_hold_for_large_inputs(backend, name, function, size):
    gate, up, x = random_weight(90, 40), random_weight(90, 40), size * torch.randn(7, 40)
    expected = function(product(x, gate)) * product(x, up)
    assert_close(gated_linear(x, gate, up, name), expected, atol=1e-5 * size**2, rtol=1e-5)


def test_a_row_does_not_depend_on_its_neighbours(native_backend):
    weight, x = random_weight(200, 300), torch.randn(40, 300)
    x[7] = torch.nan
    alone = torch.cat([linear(row[None], weight) for row in x])
    for rows in (2, 5, 8, 16, 40):
        assert_close(linear(x[:rows], weight), alone[:rows], atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", TILE_DTYPES)
def test_tiles_give_back_the_matrix_and_its_rows(backend, dtype):
    dense, chosen = torch.randn(70, 37).to(dtype), torch.tensor([[69, 0], [16, 33]])
    weight = Weight(dense)
    assert torch.equal(weight.dense(), dense)
    assert torch.equal(weight.rows(chosen), dense[chosen].float())
    for outside in (-1, 70):
        with pytest.raises(IndexError):
            weight.rows(torch.tensor([outside]))


def test_a_copy_reads_its_own_tiles(native_backend):
    weight, x = random_weight(64, 32, bias=False), torch.randn(1, 32)
    before = linear(x, weight)
    clone = copy.deepcopy(weight)
    weight.assign(torch.zeros(64, 32))
    assert torch.equal(linear(x, clone), before)
    assert not linear(x, weight).any()


@pytest.mark.parametrize("dim", [16, 80, 256])
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("tokens", [1, 200])
def test_rope_is_a_complex_product(backend, dim, normed, tokens):
    x, angles, gains = torch.randn(tokens, 3, dim), torch.randn(tokens, dim // 2), torch.randn(dim)
    source = F.rms_norm(x, (dim,), gains, 1e-6) if normed else x
    rotated = torch.complex(*source.chunk(2, -1)) * torch.exp(1j * angles)[:, None]
    norm = RMSNorm(gains, 1e-6) if normed else None
    rope_(x, angles.cos().repeat(1, 2), angles.sin().repeat(1, 2), norm)
    assert_close(x, torch.cat((rotated.real, rotated.imag), -1))


def test_the_benchmarks_read_touches_every_word(backend):
    words = torch.randint(2**31 - 1, ((3 << 18) + 64,), dtype=torch.int32)
    assert checksum(words) == int(words.sum()) % 2**32
