import math

import pytest
import torch
from torch.testing import assert_close

from kvcache.kernels import attend, attend_partly, attend_prefill
from kvcache.layer import LayerSpec
from kvcache.quantization.basis import Transform
from kvcache.quantization.codecs import BFLOAT16, Codec, Format
from quant import native
from tests.backends import TRITON, TRITON_ROUTES, is_triton
from tests.pages import Paged, buffers, dense_attention, random_transform
from tests.tiny import error

AFFINE4 = Codec(4, affine=True)
FORMATS = {
    "exact": Format(),
    "bfloat16": Format(BFLOAT16, BFLOAT16),
    "int8": Format(Codec(8), Codec(8), sinks=4, recent=32),
    "int4": Format(Codec(4), Codec(4), sinks=4, recent=32),
    "int2": Format(Codec(2), Codec(2), sinks=70, recent=5),
    "k8v4": Format(Codec(8), Codec(4), sinks=0, recent=128),
    "k4v2-no-window": Format(Codec(4), Codec(2)),
    "oscar": Format(Codec(2, True, 0.96), Codec(2, True, 0.92), sinks=4, recent=0),
    "kv4-rl": Format(AFFINE4, AFFINE4, Codec(8, affine=True), 16, 128),
}
every_format = pytest.mark.parametrize("storage", FORMATS.values(), ids=FORMATS)


SHAPES = [(64, 3), (80, 7), (96, 1), (128, 4), (192, 2), (256, 8)]


def every_backend_and_format(shapes, triton_backends):
    """Triton is slow to interpret and to compile, so a route meets each format in one shape."""
    cases = [
        (backend, name, shape)
        for backend in native.NATIVE_BACKENDS
        for name in FORMATS
        for shape in shapes
    ]
    for turn, backend in enumerate(triton_backends):
        cases += [
            (backend, name, shapes[(i + turn) % len(shapes)]) for i, name in enumerate(FORMATS)
        ]
    return pytest.mark.parametrize(
        ("fast_backend", "storage", "shape"),
        [
            pytest.param(backend, FORMATS[name], shape, id=f"{backend}-{name}-{shape}")
            for backend, name, shape in cases
        ],
        indirect=["fast_backend"],
    )


def tolerance(storage, backend):
    """Narrow pages meet 8-bit queries. Wider ones meet float32 on a CPU, and bfloat16 on a GPU."""
    bits = min(storage.keys.bits, storage.values.bits)
    if is_triton(backend) and bits in (8, 16):
        return 0.02
    return {2: 0.03, 4: 0.03, 8: 1e-4}.get(bits, 2e-5)


def reference(*arguments, **keywords):
    with native.use_backend(native.REFERENCE):
        return attend_partly(*arguments, **keywords)


@every_backend_and_format(SHAPES, TRITON_ROUTES)
def test_every_backend_matches_the_reference(fast_backend, storage, shape):
    (dim, group), limit = shape, tolerance(storage, fast_backend)
    paged = Paged(LayerSpec(2, dim, storage, random_transform(2, dim)), 5, 2300)
    with native.use_backend(native.REFERENCE):
        paged.append([0, 63, 130, 40, 600 if is_triton(fast_backend) else 2200])
    blocks, steps = (
        (paged.append(counts), torch.randn(sum(counts), 2 * group, dim))
        for counts in ([3, 1, 32, 0, 2], [1] * 5)
    )
    for (batch, queries), written in ((blocks, True), (blocks, False), (steps, True)):
        out, sums = attend_partly(paged.layer, batch, queries, dim**-0.5, written=written)
        expected, expected_sums = reference(paged.layer, batch, queries, dim**-0.5, written=written)
        assert ((out - expected).norm(dim=-1) <= limit * expected.norm(dim=-1)).all()
        assert_close(sums, expected_sums, atol=limit, rtol=0)


@every_backend_and_format([16, 80, 128], [TRITON])
def test_every_backend_writes_the_same_bytes(fast_backend, storage, shape):
    dim = shape

    def written():
        torch.manual_seed(1)
        paged = Paged(LayerSpec(2, dim, storage, random_transform(2, dim)), 2, 400)
        for counts in ([300, 5], [1, 0], [7, 66]):
            paged.append(counts)
        return paged.layer

    layer = written()
    with native.use_backend(native.REFERENCE):
        expected = written()
    if storage.keys.bits == 32:
        floats = [[data.view(torch.float32) for data in buffers(x)] for x in (layer, expected)]
        assert_close(*floats, equal_nan=True)
        return
    # A last bit of the transform's result may tip a code or a scale over.
    for data, wanted in zip(buffers(layer), buffers(expected), strict=True):
        assert (data != wanted).sum() <= 1e-3 * (wanted != 0xFF).sum()


@pytest.mark.parametrize(
    ("name", "limit"), [("exact", 1e-5), ("int8", 0.015), ("int4", 0.2), ("k8v4", 0.13)]
)
@pytest.mark.parametrize("window", [None, 150])
def test_attention_is_close_to_the_dense_model(page_backend, name, limit, window):
    paged = Paged(LayerSpec(2, 64, FORMATS[name], random_transform(2, 64), window), 1, 400)
    keys, values = torch.randn(2, 400, 2, 64)
    queries = torch.randn(20, 6, 64)
    paged.append([380], keys[:380], values[:380])
    out = attend(paged.layer, paged.append([20], keys[380:], values[380:]), queries, 0.125)
    assert error(out, dense_attention(queries, keys, values, 0.125, window)) < limit


@every_format
def test_a_block_sees_what_single_steps_do(page_backend, storage):
    spec = LayerSpec(1, 32, storage)
    block = 8 if is_triton(page_backend) else 32
    keys, values, queries = torch.randn(3, 250 + block, 1, 32)

    def in_blocks(size):
        paged = Paged(spec, 1, 282)
        paged.append([250], keys[:250], values[:250])
        parts = zip(*(x[250:].split(size) for x in (queries, keys, values)), strict=True)
        return torch.cat(
            [attend(paged.layer, paged.append([size], *kv), q, 0.2) for q, *kv in parts]
        )

    assert_close(
        in_blocks(block), in_blocks(1), atol=2e-3 if is_triton(page_backend) else 1e-5, rtol=0
    )


@every_format
@pytest.mark.parametrize("group", [1, 2, 3])
def test_a_rows_arithmetic_does_not_depend_on_its_block(native_backend, storage, group):
    """No row reaches a new page here, which would move the splits."""
    paged, queries = Paged(LayerSpec(2, 64, storage), 1, 305), torch.randn(5, 2 * group, 64)
    paged.append([300])
    block = attend(paged.layer, batch := paged.append([5]), queries, 0.1)
    for token in range(5):
        paged.lengths = batch.lengths + token
        step = attend(paged.layer, paged.batch([1]), queries[token : token + 1], 0.1)
        assert torch.equal(step[0], block[token])


@pytest.mark.parametrize(
    ("position", "is_fine"), [(0, True), (3, True), (4, False), (267, False), (268, True)]
)
def test_position_decides_between_residual_and_pool(page_backend, position, is_fine):
    paged = Paged(LayerSpec(1, 64, Format(Codec(2), Codec(2), sinks=4, recent=32)), 1, 300)
    keys, values = torch.randn(2, 300, 1, 64)
    paged.append([299], keys[:299], values[:299])
    batch = paged.append([1], keys[299:], values[299:])
    out = attend(paged.layer, batch, keys[position][None], 2.0)
    gap = error(out[0], values[position])
    assert gap < 0.005 if is_fine else 0.2 < gap < 0.6


@pytest.mark.parametrize("bits", [2, 4])
@pytest.mark.parametrize("lead", [4.0, 5.0, 6.0, 6.5, 8.0, 60.0])
def test_a_flat_tail_survives_beside_a_strong_key(fast_backend, bits, lead):
    """In 8 bits of the largest weight, all the others in its page would round to zero."""
    keys, values = torch.zeros(64, 1, 64), torch.ones(64, 1, 64)
    keys[9], values[9] = lead / 64, -1
    paged = Paged(LayerSpec(1, 64, Format(Codec(bits), Codec(bits))), 1, 64)
    paged.append([63], keys[:63], values[:63])
    arguments = (paged.layer, paged.append([1], keys[63:], values[63:]), torch.ones(1, 1, 64), 1.0)
    assert_close(attend(*arguments), reference(*arguments, written=True)[0], atol=0.02, rtol=0)


@pytest.mark.parametrize("name", ["int4", "k4v2-no-window"])
@pytest.mark.parametrize("lead", [7.0, 20.0])
def test_a_long_tail_counts_beside_a_strong_sink(fast_backend, name, lead):
    """With so large a value in the tail, it shows even at a weight below float16's range."""
    keys, values = torch.zeros(1000, 1, 64), torch.full((1000, 1, 64), math.exp(lead) / 1000)
    keys[0], values[0] = lead / 64, 0
    paged = Paged(LayerSpec(1, 64, FORMATS[name]), 1, 1000)
    with native.use_backend(native.REFERENCE):
        paged.append([999], keys[:999], values[:999])
    batch = paged.append([1], keys[999:], values[999:])
    arguments = (paged.layer, batch, torch.ones(1, 1, 64), 1.0)
    expected = reference(*arguments, written=True)[0]
    assert expected.min() > 0.4
    # In bfloat16, a logit of 20 is off by up to 0.04.
    assert_close(attend(*arguments), expected, atol=0, rtol=0.05)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_the_largest_codes_overflow_no_sum(fast_backend, bits):
    storage = Format(Codec(bits, affine=True), Codec(bits, affine=True))
    rows = torch.ones(128, 1, 256)
    rows[..., 0] = 0
    paged = Paged(LayerSpec(1, 256, storage), 1, 128)
    paged.append([127], rows[:127], rows[:127])
    queries = torch.tensor([1.0, -1.0]).view(1, 2, 1).repeat(1, 1, 256)
    arguments = (paged.layer, paged.append([1], rows[127:], rows[127:]), queries, 0.1)
    expected = reference(*arguments, written=True)
    assert_close(attend_partly(*arguments, written=True), expected, atol=0.01, rtol=0)


@every_format
def test_nan_in_a_query_shows_in_its_row_alone(page_backend, storage):
    paged = Paged(LayerSpec(1, 32, storage), 1, 301)
    paged.append([300])
    queries = torch.randn(1, 2, 32)
    queries[0, 0, 5] = torch.nan
    out = attend(paged.layer, paged.append([1]), queries, 0.2)
    assert out[0, 0].isnan().all()
    assert out[0, 1].isfinite().all()


def test_heads_may_differ_in_length(page_backend):
    keys, values = torch.randn(2, 201, 2, 32)
    paged = Paged(LayerSpec(2, 32), 1, 201)
    paged.append([200], keys[:200], values[:200])
    paged.lengths[0, 1] = 70
    queries = torch.randn(1, 2, 32)
    out = attend(paged.layer, paged.append([1], keys[200:], values[200:]), queries, 0.2)
    kept = [*range(70), 200]
    assert_close(out[:, 0], dense_attention(queries, keys, values, 0.2)[:, 0])
    assert_close(out[:, 1], dense_attention(queries, keys[kept], values[kept], 0.2)[:, 1])


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("transformed", [False, True])
def test_prefill_joins_its_own_tokens_with_the_history(page_backend, window, transformed):
    transform = random_transform(2, 48) if transformed else Transform()
    paged = Paged(LayerSpec(2, 48, Format(), transform, window), 3, 90)
    history, counts = [90, 0, 7], [110, 9, 0] if is_triton(page_backend) else [300, 65, 0]
    old, new = torch.randn(2, sum(history), 2, 48), torch.randn(2, sum(counts), 2, 48)
    queries = torch.randn(sum(counts), 6, 48)
    paged.append(history, *old)
    out = attend_prefill(paged.layer, paged.batch(counts), queries, *new, 0.15)
    parts = (out.split(counts), queries.split(counts), old.split(history, 1), new.split(counts, 1))
    for actual, own_queries, before, own in zip(*parts, strict=True):
        expected = dense_attention(own_queries, *torch.cat((before, own), 1), 0.15, window)
        assert_close(actual, expected)
