import pytest
import torch
from torch.testing import assert_close

from bench.quality.mismatch import sampler_mismatch
from kvcache.kernels import attend
from kvcache.layer import LayerSpec
from kvcache.quantization.basis import Basis, Transform
from kvcache.quantization.codecs import BFLOAT16, Codec, Format
from quant.transforms import signed_hadamard
from tests.pages import Paged
from tests.tiny import error

CODECS = [Codec(bits, affine) for bits in (8, 4, 2) for affine in (False, True)]


@pytest.mark.parametrize(
    ("bits", "low", "high"), [(8, 0.004, 0.008), (4, 0.09, 0.12), (2, 0.3, 0.38)]
)
def test_error_on_gaussian_rows_is_near_the_optimum(bits, low, high):
    rows, codec = torch.randn(500, 128), Codec(bits)
    assert low < error(codec.decode(*codec.encode(rows)), rows) < high


@pytest.mark.parametrize("bits", [2, 4])
def test_a_packed_key_keeps_its_product_with_itself(bits):
    rows, codec = torch.randn(100, 64), Codec(bits)
    products = (codec.decode(*codec.encode(rows)) * rows).sum(-1)
    assert_close(products, rows.square().sum(-1), rtol=2**-8, atol=0)


def test_clipping_spends_no_level_on_an_outlier():
    rows = torch.randn(50, 128)
    rows[:, 0] = 100
    clipped, whole = Codec(2, True, 0.96), Codec(2, True)
    assert error(clipped.decode(*clipped.encode(rows))[:, 1:], rows[:, 1:]) < 0.5
    assert error(whole.decode(*whole.encode(rows))[:, 1:], rows[:, 1:]) > 2


def awkward_rows():
    rows = torch.tensor([0, 100, 100, 1e-7, 60_000]).half()[:, None].repeat(1, 64)
    rows[2, 0] = rows[2, 0].nextafter(torch.tensor(200).half())
    rows[4, ::2] *= -1
    return rows.float()


@pytest.mark.parametrize("codec", [*CODECS, BFLOAT16], ids=str)
@pytest.mark.parametrize("rotated", [False, True])
def test_constant_tiny_and_huge_float16_rows_come_back(page_backend, codec, rotated):
    basis = Basis.of(None, signed_hadamard(64)[None]) if rotated else Basis()
    paged = Paged(LayerSpec(1, 64, Format(codec, codec), Transform(basis, basis)), 5, 1)
    rows = awkward_rows()[:, None]
    # A sequence of one token gets that token's value back.
    out = attend(paged.layer, paged.append([1] * 5, rows, rows), torch.randn(5, 1, 64), 0.125)
    limit = {2: 0.6, 4: 0.15}.get(codec.bits, 0.01) if rotated else 0.01
    assert ((out - rows).norm(dim=-1) <= limit * rows.norm(dim=-1)).all()


def test_sampler_mismatch_counts_only_ratios_above_the_cap():
    trainer = torch.tensor([0.1, 0.3, 0.1 / 3, 0.1]).log()
    report = sampler_mismatch(torch.full((4,), 0.1).log(), trainer)
    assert report.truncated == 0.25
    assert report.mean_gap == pytest.approx(1.0986 / 2, abs=1e-4)
    assert report.p99_gap == pytest.approx(1.0986, abs=1e-4)
