"""Soft caps, chunks, learned sinks, wide and unequal heads, latents and drift, in each back end."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from kvcache.kernels import attend_partly, compact, read_keys, select, write, write_and_attend
from kvcache.layer import LayerSpec
from quant import native
from tests.backends import TRITON_ROUTES, is_triton
from tests.kernels.test_attention import FORMATS, reference, tolerance
from tests.pages import Paged, dense_attention, random_transform
from tests.tiny import error

VARIANTS = {
    "softcap": {"dim": 64, "softcap": 1.5},
    "chunked": {"dim": 32, "window": 100, "is_chunked": True},
    "narrow-values": {"dim": 192, "value_dim": 128},
    "wide-values": {"dim": 48, "value_dim": 80},
    "512": {"dim": 512},
    "latent": {"dim": 576, "is_latent": True},
    "small-latent": {"dim": 80, "is_latent": True},
    "drift": {"dim": 64, "drift": (3, 2)},
    "capped-drift": {"dim": 32, "drift": (9, 1), "softcap": 3.0, "window": 150},
}
PAGE_FORMATS = ["int4", "exact", "int2", "bfloat16", "kv4-rl", "int8"]


def spec_of(variant, name):
    fields = dict(VARIANTS[variant])
    transform = random_transform(
        2, fields["dim"], fields.get("value_dim"), fields.pop("drift", None)
    )
    return LayerSpec(2, format=FORMATS[name], transform=transform, **fields)


def cases():
    """Triton is slow to interpret, so only the latent meets every format there."""
    for index, variant in enumerate(VARIANTS):
        yield from ((b, variant, name) for b in native.NATIVE_BACKENDS for name in PAGE_FORMATS)
        for turn, route in enumerate(TRITON_ROUTES):
            names = PAGE_FORMATS[turn::2] if variant == "small-latent" else ()
            yield from ((route, variant, n) for n in names or [PAGE_FORMATS[(index + turn) % 3]])


@pytest.mark.parametrize(
    ("fast_backend", "variant", "name"), list(cases()), indirect=["fast_backend"]
)
def test_every_backend_matches_the_reference(fast_backend, variant, name):
    spec = spec_of(variant, name)
    # A wide query is rounded more coarsely, so that its sums fit 16 bits.
    paged, limit = (
        Paged(spec, 2, 400),
        tolerance(spec.format, fast_backend) * max(1, spec.dim / 256),
    )
    with native.use_backend(native.REFERENCE):
        paged.append([3, 290])
    queries, batch = torch.randn(15, 6, spec.dim), paged.append([2, 13])
    out, sums = attend_partly(paged.layer, batch, queries, spec.dim**-0.5, written=True)
    expected, expected_sums = reference(paged.layer, batch, queries, spec.dim**-0.5, written=True)
    assert ((out - expected).norm(dim=-1) <= limit * expected.norm(dim=-1)).all()
    assert_close(sums, expected_sums, atol=limit, rtol=0)


@pytest.mark.parametrize("origin", [0, 64, 101])
def test_a_drift_is_followed_from_any_origin(fast_backend, origin):
    """Triton has a short way for tiles that lie between two corners."""
    paged = Paged(spec := spec_of("drift", "int4"), 1, 500)
    rows, origins = torch.randn(2, 480, 2, spec.dim), torch.tensor([origin], dtype=torch.int32)
    with native.use_backend(native.REFERENCE):
        write(paged.layer, replace(paged.batch([480]), origins=origins), *rows)
    paged.lengths += 477
    operands = (
        paged.layer,
        replace(paged.batch([3]), origins=origins),
        torch.randn(3, 8, 64),
        0.125,
    )
    (out, sums), expected = (
        attend_partly(*operands, written=True),
        reference(*operands, written=True),
    )
    limit = tolerance(spec.format, fast_backend)
    assert error(out, expected[0]) < limit
    assert_close(sums, expected[1], atol=limit, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_prefill_and_decode_with_learned_sinks_equal_the_dense_model(page_backend, variant):
    spec, sinks = spec_of(variant, "exact"), 2 + torch.randn(4)
    passes = [("prefill", 100), ("prefill", 95), ("decode", 9)]
    passes = passes[::2] if is_triton(page_backend) and spec.dim > 100 else passes
    total, scale = sum(count for _, count in passes), spec.dim**-0.5
    paged, queries, keys = Paged(spec, 1, total), *(torch.randn(total, n, spec.dim) for n in (4, 2))
    values = keys if spec.is_latent else torch.randn(total, 2, spec.value_dim)
    for mode, count in passes:
        end = int(paged.lengths[0, 0]) + count
        new = [x[end - count : end] for x in (queries, keys, values)]
        out = write_and_attend(paged.layer, paged.batch([count]), mode, *new, scale, sinks)
        paged.lengths += count
        shape = (spec.window, spec.is_chunked and spec.window, spec.softcap, sinks)
        assert error(out, dense_attention(new[0], keys[:end], values[:end], scale, *shape)) < 1e-5


@pytest.mark.parametrize("variant", ["small-latent", "wide-values"])
def test_compaction_moves_each_row_once(page_backend, variant):
    paged = Paged(spec := spec_of(variant, "int4"), 1, 200)
    paged.append([180])
    batch, every = paged.batch([0]), torch.arange(180, dtype=torch.int32).repeat(2, 1)
    before = read_keys(paged.layer, batch, every)
    order, kept = select(torch.arange(100.0).repeat(2, 1), 60)
    compact(paged.layer, batch, order, kept, 76, True)
    after = read_keys(paged.layer, batch, every[:, :140].contiguous())
    assert after.shape[-1] == spec.dim
    assert_close(
        after[..., 0].sort().values, before[:, [*range(4), *range(44, 180)], 0].sort().values
    )


def test_a_latent_is_stored_once():
    latent, pair = (LayerSpec(1, 576, FORMATS["int4"], is_latent=x) for x in (True, False))
    assert latent.page_bytes == 64 * 290 == pair.page_bytes / 2
    assert 2 * Paged(latent, 1, 640).layer.nbytes == Paged(pair, 1, 640).layer.nbytes
