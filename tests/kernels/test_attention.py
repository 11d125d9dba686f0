import pytest
import torch
from torch.testing import assert_close

from kvcache.basis import Transform
from kvcache.codecs import BFLOAT16, Codec, Format
from kvcache.kernels import attend, attend_partly, attend_prefill
from kvcache.layer import LayerSpec
from quant import native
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
    "k4v2-no-ring": Format(Codec(4), Codec(2)),
    "oscar": Format(Codec(2, True, 0.96), Codec(2, True, 0.92), sinks=4, recent=0),
    "kv4-rl": Format(AFFINE4, AFFINE4, Codec(8, affine=True), 16, 128),
}
every_format = pytest.mark.parametrize("storage", FORMATS.values(), ids=FORMATS)


def tolerance(storage):
    """Narrow pages meet 8-bit queries and weights. 8-bit codes are summed before being centred."""
    return {2: 0.03, 4: 0.03, 8: 1e-4}.get(min(storage.keys.bits, storage.values.bits), 2e-5)


def reference(*arguments, **keywords):
    with native.use_form(native.REFERENCE):
        return attend_partly(*arguments, **keywords)


@every_format
@pytest.mark.parametrize(
    ("dim", "group"), [(64, 3), (80, 7), (96, 1), (128, 4), (192, 2), (256, 8)]
)
def test_every_form_matches_the_reference(native_form, storage, dim, group):
    history, counts = [0, 63, 130, 40, 2200], [3, 1, 32, 0, 2]
    paged = Paged(LayerSpec(2, dim, storage, random_transform(2, dim)), 5, 2300)
    paged.append(history)
    batch, queries = paged.append(counts), torch.randn(sum(counts), 2 * group, dim)
    for written in (True, False):
        out, sums = attend_partly(paged.layer, batch, queries, dim**-0.5, written=written)
        expected, expected_sums = reference(paged.layer, batch, queries, dim**-0.5, written=written)
        gaps = (out - expected).norm(dim=-1)
        assert (gaps <= tolerance(storage) * expected.norm(dim=-1)).all()
        assert_close(sums, expected_sums, atol=tolerance(storage), rtol=0)


@every_format
@pytest.mark.parametrize("dim", [16, 80, 128])
def test_every_form_writes_the_same_bytes(native_form, storage, dim):
    def written():
        torch.manual_seed(1)
        paged = Paged(LayerSpec(2, dim, storage, random_transform(2, dim)), 2, 400)
        for counts in ([300, 5], [1, 0], [7, 66]):
            paged.append(counts)
        return paged.layer

    layer = written()
    with native.use_form(native.REFERENCE):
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
def test_attention_is_close_to_the_dense_model(form, name, limit, window):
    paged = Paged(LayerSpec(2, 64, FORMATS[name], random_transform(2, 64), window), 1, 400)
    keys, values = torch.randn(2, 400, 2, 64)
    queries = torch.randn(20, 6, 64)
    paged.append([380], keys[:380], values[:380])
    out = attend(paged.layer, paged.append([20], keys[380:], values[380:]), queries, 0.125)
    assert error(out, dense_attention(queries, keys, values, 0.125, window)) < limit


@every_format
def test_a_block_sees_what_single_steps_do(form, storage):
    spec = LayerSpec(1, 32, storage)
    keys, values, queries = torch.randn(3, 282, 1, 32)

    def in_blocks(size):
        paged = Paged(spec, 1, 282)
        paged.append([250], keys[:250], values[:250])
        parts = zip(*(x[250:].split(size) for x in (queries, keys, values)), strict=True)
        return torch.cat(
            [attend(paged.layer, paged.append([size], *kv), q, 0.2) for q, *kv in parts]
        )

    assert_close(in_blocks(32), in_blocks(1), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("position", "is_fine"), [(0, True), (3, True), (4, False), (267, False), (268, True)]
)
def test_position_decides_between_ring_and_pool(form, position, is_fine):
    paged = Paged(LayerSpec(1, 64, Format(Codec(2), Codec(2), sinks=4, recent=32)), 1, 300)
    keys, values = torch.randn(2, 300, 1, 64)
    paged.append([299], keys[:299], values[:299])
    batch = paged.append([1], keys[299:], values[299:])
    out = attend(paged.layer, batch, keys[position][None], 2.0)
    gap = error(out[0], values[position])
    assert gap < 0.005 if is_fine else 0.2 < gap < 0.6


@pytest.mark.parametrize("bits", [2, 4])
@pytest.mark.parametrize("lead", [4.0, 5.0, 6.0, 6.5, 8.0, 60.0])
def test_a_flat_tail_survives_beside_a_strong_key(native_form, bits, lead):
    """In 8 bits of the largest weight, all the others in its page would round to zero."""
    keys, values = torch.zeros(64, 1, 64), torch.ones(64, 1, 64)
    keys[9], values[9] = lead / 64, -1
    paged = Paged(LayerSpec(1, 64, Format(Codec(bits), Codec(bits))), 1, 64)
    paged.append([63], keys[:63], values[:63])
    arguments = (paged.layer, paged.append([1], keys[63:], values[63:]), torch.ones(1, 1, 64), 1.0)
    assert_close(attend(*arguments), reference(*arguments, written=True)[0], atol=0.02, rtol=0)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_the_largest_codes_overflow_no_sum(native_form, bits):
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
def test_nan_in_a_query_shows_in_its_row_alone(form, storage):
    paged = Paged(LayerSpec(1, 32, storage), 1, 301)
    paged.append([300])
    queries = torch.randn(1, 2, 32)
    queries[0, 0, 5] = torch.nan
    out = attend(paged.layer, paged.append([1]), queries, 0.2)
    assert out[0, 0].isnan().all()
    assert out[0, 1].isfinite().all()


def test_heads_may_differ_in_length(form):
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
def test_prefill_joins_its_own_tokens_with_the_history(form, window, transformed):
    transform = random_transform(2, 48) if transformed else Transform()
    paged = Paged(LayerSpec(2, 48, Format(), transform, window), 3, 90)
    history, counts = [90, 0, 7], [300, 65, 0]
    old, new = torch.randn(2, sum(history), 2, 48), torch.randn(2, sum(counts), 2, 48)
    queries = torch.randn(sum(counts), 6, 48)
    paged.append(history, *old)
    out = attend_prefill(paged.layer, paged.batch(counts), queries, *new, 0.15)
    parts = (out.split(counts), queries.split(counts), old.split(history, 1), new.split(counts, 1))
    for actual, own_queries, before, own in zip(*parts, strict=True):
        expected = dense_attention(own_queries, *torch.cat((before, own), 1), 0.15, window)
        assert_close(actual, expected)
