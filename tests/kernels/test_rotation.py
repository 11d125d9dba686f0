"""Rotated and symmetric weights in 16 bits, as a GPU runs them."""

import pytest
import torch
import torch.nn.functional as F

from quant import native
from quant.grids import ROTATION_BLOCK as BLOCK
from quant.kernels.operand import headroom_for
from quant.kernels.packed_linear import packed_linear
from quant.kernels.rotation import rotated_input
from quant.transforms import hadamard
from tests import backends
from tests.kernels.test_packed import SCALED, assert_near, packed_and_dense

HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@pytest.fixture(params=[native.REFERENCE, backends.TRITON])
def gpu_backend(request):
    with backends.running_in(request.param):
        yield


def rotated(x, scales):
    return ((x.double() * scales).unflatten(1, (-1, BLOCK)) @ hadamard(BLOCK)).flatten(1).float()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rows", "inputs"), [(0, 32), (1, 32), (3, 1120)])
def test_each_block_is_scaled_and_mixed(gpu_backend, dtype, rows, inputs):
    x, scales = torch.randn(rows, 2 * inputs).to(dtype)[:, ::2], torch.randn(inputs)
    actual = rotated_input(x, scales)
    assert actual.dtype is dtype
    tolerance = max(1e-6, torch.finfo(dtype).eps)
    assert_near(actual.float() * headroom_for(dtype), rotated(x, scales), tolerance)


@pytest.mark.parametrize("rows", [2, 257], ids=["fused", "dequantized"])
def test_a_rotation_does_not_overflow_float16(gpu_backend, rows):
    """The first row's block adds up to 16 times the largest float16. The second is tiny."""
    weight, dense = packed_and_dense(SCALED["int4"]._replace(unit=2.0**-20), 64, 64)
    weight.rotation, x = torch.full((64,), 3.0), torch.randn(rows, 64).half()
    x[0, :BLOCK], x[1] = 60000, x[1] / 30
    expected = F.linear(rotated(x, weight.rotation), dense)
    assert_near(packed_linear(x, weight.operand, None).float(), expected, 2e-3)


@HALVES
@pytest.mark.parametrize("name", SCALED)
def test_triton_dequantizes_each_weight_with_one_rounding_at_most(name, dtype):
    """An identity reads the weights back, whose scales are of every size."""
    with backends.running_in(backends.TRITON):
        weight, dense = packed_and_dense(SCALED[name]._replace(unit=0.125), 64, 128)
        actual = packed_linear(torch.eye(128, dtype=dtype), weight.operand, None)
    assert torch.equal(actual.T, dense.to(dtype))
    assert weight.grid.bits > 4 or torch.equal(actual.T.float(), dense)


def test_triton_splits_a_long_row_among_eight_warps():
    with backends.running_in(backends.TRITON):
        from quant.kernels.gpu.tiles import tile_for

        weight, dense = packed_and_dense(SCALED["nvfp4"], 16, 2064)
        x = torch.randn(1, 2064).half()
        assert tile_for(x, weight.operand, 1, 16).splits == 8
        assert_near(packed_linear(x, weight.operand, None).float(), x.float() @ dense.T, 1e-3)
