"""The native library refuses what would take it outside a buffer."""

import ctypes
from dataclasses import replace

import pytest
import torch

from kvcache.kernels import attend, write
from kvcache.layer import LayerSpec
from kvcache.quantization.basis import Basis, Transform
from kvcache.quantization.codecs import Codec, Format
from quant import native
from quant.kernels import RMSNorm, gated_linear, linear, linears, rope_
from quant.weights import Weight
from tests.pages import Paged, buffers

pytestmark = pytest.mark.usefixtures("native_backend")
SPEC = LayerSpec(2, 32, Format(Codec(4), Codec(2), sinks=4, recent=8))


def ints(*rows):
    return torch.tensor(rows, dtype=torch.int32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"table": ints([[0, 1], [2, 4]])}, "page id 4 is outside the pool of 4"),
        ({"table": ints([[0, -1], [2, 3]])}, "page id -1"),
        ({"table": ints([[0, 1]])}, "the page table has 8 bytes"),
        ({"table": torch.zeros(1, 2, 2, dtype=torch.int64)}, "contiguous torch.int32"),
        ({"lengths": ints([100, 500])}, "longer than its page table"),
        ({"lengths": ints([100, -1])}, "a length is out of range"),
        ({"lengths": ints([100, 2**31 - 1])}, "a length is out of range"),
        ({"lengths": ints([100])}, "lengths has 4 bytes"),
        ({"offsets": ints(0, 2)}, "where its shape needs"),
        ({"offsets": ints(1, 1)}, "start at zero"),
        ({"offsets": ints(0, -1)}, "must not fall"),
        ({"residual_starts": ints([0, -5])}, "residual window start"),
        ({"residuals": ints(1)}, "the residual window of a sequence does not exist"),
        ({"residuals": ints(-1)}, "the residual window of a sequence does not exist"),
    ],
)
def test_a_bad_batch_is_refused_before_any_write(change, message):
    paged = Paged(SPEC, 1, 128)
    paged.append([100])
    batch, rows = replace(paged.batch([1]), **change), torch.randn(1, 2, 32)
    before = [data.clone() for data in buffers(paged.layer)]
    with pytest.raises(ValueError, match=message):
        write(paged.layer, batch, rows, rows)
    with pytest.raises(ValueError, match=message):
        attend(paged.layer, batch, rows, 1.0)
    assert all(map(torch.equal, buffers(paged.layer), before))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dim": 24}, "multiple of 16"),
        ({"dim": 592}, "at most 576"),
        ({"format": Format(Codec(3), Codec(4))}, "unknown page width"),
        ({"format": Format(Codec(2, True, 1.5), Codec(4))}, "clip ratio"),
        ({"transform": Transform(Basis(mean=torch.zeros(1, 32)))}, "the mean"),
        ({"transform": Transform(Basis.of(None, torch.zeros(3, 32, 32)))}, "the transform"),
    ],
)
def test_a_bad_layer_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        Paged(replace(SPEC, **change), 1, 64).append([1])


def test_a_block_longer_than_the_residuals_slack_is_refused():
    paged = Paged(SPEC, 1, 200)
    with pytest.raises(ValueError, match="residual window's slack"):
        attend(paged.layer, paged.append([200]), torch.randn(200, 2, 32), 1.0)


WEIGHT, OTHER, X = Weight(torch.ones(8, 16)), Weight(torch.ones(9, 32)), torch.ones(2, 16)
ANGLES = torch.ones(2, 16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linear(torch.ones(2, 32), WEIGHT), "32 channels"),
        (lambda: linear(X.double(), WEIGHT), "float32"),
        (lambda: linear(X, WEIGHT, torch.ones(1, 8)), "the residual"),
        (lambda: linears(X, [WEIGHT, OTHER]), "number of inputs"),
        (lambda: linears(X, [WEIGHT], RMSNorm(torch.ones(8), 1e-5)), "norm's weight"),
        (lambda: gated_linear(X, WEIGHT, Weight(torch.ones(70, 16)), "silu"), "one size"),
        (lambda: rope_(torch.ones(2, 1, 16), ANGLES, ANGLES[:1]), "sin"),
        (lambda: rope_(torch.ones(2, 2, 16)[:, :1], ANGLES, ANGLES), "contiguous"),
    ],
)
def test_bad_shapes_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_an_unknown_backend_is_refused():
    call = native.function("accel_checksum", ctypes.c_int64, native.Span, ctypes.c_void_p)
    with pytest.raises(ValueError, match="cannot run the requested back end"):
        call(7, native.ABSENT, None)
