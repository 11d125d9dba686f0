"""A layer's attention as a GPU runs it: its launches, its division of work, and its prefill."""

import dataclasses
import itertools

import pytest
import torch
from torch.testing import assert_close

from accel.runtime.kernel_checks import TOLERANCE
from kvcache import checks
from kvcache.kernels import Rotary, attend_partly, flash, write_and_attend
from kvcache.layer import LayerSpec
from kvcache.quantization.codecs import exact_format
from kvcache.store import KVStore
from quant import native
from quant.kernels import RMSNorm, backends
from tests.backends import TRITON, running_in
from tests.card import Card
from tests.kernels.test_attention import FORMATS, reference
from tests.pages import Paged, dense_attention, random_transform
from tests.tiny import error

pytestmark = pytest.mark.slow
DECODE = ["prepare_rows", "attend_in_splits", "merge_splits"]
CUDA = torch.device("cuda", 0)


@pytest.fixture
def in_triton():
    with running_in(TRITON):
        yield


def random_rope(tokens, dim, has_norms=True, dtype=torch.float32, device=None):
    cos, sin = torch.randn(2, tokens, dim, dtype=dtype, device=device)
    weights = torch.randn(2, dim, dtype=dtype, device=device) / 4
    return Rotary(cos, sin, *(RMSNorm(x, 1e-5, 1.0) for x in weights if has_norms))


@pytest.mark.parametrize(("dim", "has_norms", "writes"), [(80, True, True), (32, False, False)])
@pytest.mark.parametrize(("mode", "history"), [("decode", 70), ("prefill", 70), ("prefill", 0)])
def test_the_rotation_is_fused_in_and_stays_in_place(
    page_backend, mode, history, dim, has_norms, writes
):
    counts, rope = [9, 0, 10], random_rope(19, dim, has_norms)
    spec, joined = LayerSpec(2, dim, transform=random_transform(2, dim)), torch.randn(19, 10, dim)

    def run(rows, rope):
        torch.manual_seed(1)
        (paged := Paged(spec, 3, 90)).append([history, 0, history])
        if not writes:
            paged.lengths = paged.append(counts).lengths
        batch = paged.batch(counts)
        out = write_and_attend(paged.layer, batch, mode, *rows, 0.1, None, writes, rope)
        return out, *rows, paged.layer.keys.data.view(torch.float32)

    plain = [x.contiguous() for x in joined.split([6, 2, 2], 1)]
    # Triton also takes them as the parts of one projection.
    given = joined.split([6, 2, 2], 1) if page_backend == TRITON else [x.clone() for x in plain]
    with native.use_backend(native.REFERENCE):
        rope.apply_(*plain[:2])
        expected = run(plain, None)
    assert_close(run(given, rope), expected, atol=1e-4, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    "change",
    [
        {"cos": torch.zeros(2, 32)},
        {"sin": torch.zeros(1, 16)},
        {"key_norm": RMSNorm(torch.ones(64), 1e-5)},
    ],
)
def test_a_rotation_of_the_wrong_shape_is_refused(in_triton, change):
    paged, rope = Paged(LayerSpec(1, 32), 1, 1), random_rope(1, 32)._replace(**change)
    rows = torch.randn(3, 1, 1, 32)
    with pytest.raises(ValueError, match=r"where the input needs|must have 32"):
        write_and_attend(paged.layer, paged.batch([1]), "decode", *rows, 0.1, rope=rope)


def test_a_decode_step_is_three_launches_and_no_operator():
    transform = random_transform(2, 32, drift=(3, 1))
    with Card() as card:
        spec = LayerSpec(2, 32, FORMATS["int4"], transform.to(CUDA), softcap=5.0)
        (store := KVStore([spec], CUDA)).begin([3, 1], "decode")
        rows = [torch.randn(4, n, 32, dtype=torch.float16, device=CUDA) for n in (4, 2, 2)]
        sinks, rope = rows[0][0, 0, :4].clone(), random_rope(4, 32, True, torch.float16, CUDA)
        operands = store.operands(0)
        with card.counting() as counts, card.strictly():
            write_and_attend(*operands, "decode", *rows, 0.2, sinks, rope=rope)
    assert (counts.launches, counts.operators) == (DECODE, [])


@pytest.mark.parametrize(
    ("name", "traits"), [("int2", {"dim": 64}), ("int4", {"dim": 80, "is_latent": True})]
)
def test_right_kernels_pass_the_check_at_load_with_room_to_spare(name, traits):
    spec = checks.small_spec(LayerSpec(1, format=FORMATS[name], **traits))
    with Card():
        assert checks.attention_error(spec, 2, torch.bfloat16, CUDA) < TOLERANCE / 3


def test_the_check_at_load_finds_a_wrong_rotation(in_triton, monkeypatch):
    monkeypatch.setattr("kvcache.kernels.gpu.preparing._rope", lambda *unused: None)
    device = torch.get_default_device()
    if device.type == "cuda":
        pytest.skip("only the interpreter calls a kernel's parts by name")
    assert checks.attention_error(LayerSpec(1, 16), 1, torch.float32, device) > TOLERANCE


def division_of(lengths, counts, heads=8, group=4):
    """The pages that each of an H100's programs reads, and how many were launched and would fit."""
    from kvcache.kernels.gpu import launches, tuning

    spec = LayerSpec(heads, 16, FORMATS["int4"])
    paged, config = Paged(spec, len(lengths), 0), tuning.config_for("sm_90", "4/128/step")
    paged.lengths += torch.tensor(lengths, dtype=torch.int32)[:, None]
    addresses = torch.zeros(6, dtype=torch.int64)
    batch = dataclasses.replace(paged.batch(counts), max_tokens=32, addresses=addresses)
    queries = torch.zeros(sum(counts), heads * group, 16)
    asked = launches.Attention(0.1, True, queries)
    first, second, _ = launches.attend(
        paged.layer, batch, launches.NewRows(queries), asked, config, 132
    )
    first._replace(grid=(1, 1)).run()
    named = dict(zip(first.kernel.arg_names, first.arguments, strict=True))
    pages = []
    for run, programs in enumerate(named["firsts"].diff().tolist()):
        length, count = lengths[run // heads], counts[run // heads]
        blocks = -(-count * group // config.rows)
        assert bool(programs) == bool(blocks)
        if blocks:
            splits = programs // blocks - named["residual_splits"]
            pages += [(length + count) / 64 / splits] * (splits * blocks)
    assert named["firsts"][-1] <= second.grid[0]
    return pages, second.grid[0], 132 * config.programs


@pytest.mark.parametrize("sequences", [1, 64, 256])
def test_one_long_sequence_is_spread_over_the_whole_gpu(in_triton, sequences):
    lengths = [100] * sequences
    lengths[sequences // 2] = 1 << 18
    pages, launched, wave = division_of(lengths, [1] * sequences)
    assert max(pages) <= 1.1 * sum(pages) / wave
    assert launched <= wave + 3 * 8 * max(3, sequences)


@pytest.mark.parametrize("sequences", [3, 8, 100])
def test_no_split_is_much_longer_than_an_even_share(in_triton, sequences):
    lengths = (2 ** (17 * torch.rand(sequences))).long().tolist()
    counts = [8, *torch.randint(0, 9, (sequences - 1,)).tolist()]
    pages, _, wave = division_of(lengths, counts)
    assert max(pages) <= max(4, 2.2 * sum(pages) / wave)


def test_equal_sequences_fill_one_wave(in_triton):
    pages, _, wave = division_of([32768] * 8, [1] * 8)
    assert 0.9 * wave <= len(pages) <= wave


def test_more_runs_than_one_round_of_the_search_find_their_programs(in_triton):
    counts = [0] * 70
    counts[0], counts[33], counts[-2] = 1, 3, 2
    paged = Paged(LayerSpec(2, 16), 70, 400)
    paged.append([130 * count for count in counts])
    operands = (paged.layer, paged.append(counts), torch.randn(6, 8, 16), 0.2)
    assert_close(attend_partly(*operands, written=True), reference(*operands, written=True))


@pytest.mark.parametrize("written", [False, True])
def test_many_queries_attend_piece_by_piece(in_triton, monkeypatch, written):
    monkeypatch.setattr("kvcache.kernels.gpu.operators.PIECE_ELEMENTS", 25 * 4 * 16)
    paged = Paged(LayerSpec(1, 16, transform=random_transform(1, 16), window=150), 4, 300)
    paged.append([200, 0, 9, 130])
    operands = (paged.layer, paged.append([60, 0, 7, 40]), torch.randn(107, 4, 16), 0.2)
    assert_close(attend_partly(*operands, written=written), reference(*operands, written=written))


@pytest.mark.parametrize("name", ["int4", "int2", "kv4-rl", "k8v4", "bfloat16"])
@pytest.mark.parametrize("count", [8, 40])
def test_the_shipped_wide_tiles_match_the_reference(in_triton, name, count):
    transform = random_transform(1, 128, drift=(3, 2) if name == "int2" else None)
    paged = Paged(LayerSpec(1, 128, FORMATS[name], transform), 1, 500)
    with native.use_backend(native.REFERENCE):
        paged.append([450])
    operands = (paged.layer, paged.batch([count]), torch.randn(count, 4, 128), 128**-0.5)
    out, sums = attend_partly(*operands, written=False)
    expected, expected_sums = reference(*operands, written=False)
    assert ((out - expected).norm(dim=-1) <= 0.03 * expected.norm(dim=-1)).all()
    assert_close(sums, expected_sums, atol=0.03, rtol=0)


@pytest.mark.parametrize("lead", [6.0, 20.0])
def test_a_tail_counts_beside_a_strong_sink_in_the_mixed_route(in_triton, lead):
    keys, values = torch.zeros(300, 1, 64), torch.full((300, 1, 64), 2.72**lead / 300)
    keys[70], values[70] = lead / 64, 0
    paged = Paged(LayerSpec(1, 64, FORMATS["k4v2-no-window"]), 1, 300)
    paged.append([300], keys, values)
    operands = (paged.layer, paged.batch([1]), torch.ones(1, 1, 64), 1.0)
    with backends.use_triton(route="mixed", rows=16, axis=1):
        out, _ = attend_partly(*operands, written=False)
    assert out.min() > 0.4
    assert_close(out, reference(*operands, written=False)[0], atol=0, rtol=0.01)


PREFILLS = {
    "plain": {},
    "window": {"window": 30},
    "chunks": {"window": 64, "is_chunked": True},
    "narrow values": {"value_dim": 16},
    "softcap": {"softcap": 2.0},
}


@pytest.mark.parametrize("variant", PREFILLS)
@pytest.mark.parametrize("has_sinks", [False, True])
def test_a_prefill_gives_its_own_tokens_to_torch_and_never_waits(variant, has_sinks):
    spec = LayerSpec(2, 32, exact_format(torch.float16), **PREFILLS[variant])
    shapes, sinks = ((4, 32), (2, 32), (2, spec.value_dim)), torch.randn(4) if has_sinks else None
    sequences = [[torch.randn(64, *shape).half() for shape in shapes] for _ in range(3)]
    passes, own = [([0, 0, 0], [40, 0, 5]), ([40, 0, 5], [64, 50, 5])], []
    with Card() as card:
        store = KVStore([spec], CUDA)
        for starts, ends in passes:
            spans = list(zip(sequences, starts, ends, strict=True))
            rows = [torch.cat([x[i][a:b] for x, a, b in spans]).to(CUDA) for i in range(3)]
            store.begin([b - a for _, a, b in spans], "prefill")
            operands, on_card = store.operands(0), sinks.to(CUDA) if has_sinks else None
            with card.counting() as counts, card.strictly():
                out = write_and_attend(*operands, "prefill", *rows, 0.2, on_card)
            store.commit()
            shape = (spec.window, spec.is_chunked and spec.window, spec.softcap, sinks)
            expected = [
                dense_attention(q[a:b], k[:b], v[:b], 0.2, *shape)
                for (q, k, v), a, b in spans
                if a < b
            ]
            assert error(out.cpu().float(), torch.cat(expected)) < 2e-3
            assert ("_flash_attention_forward" in counts.operators) == (not spec.softcap)
            own.append(counts.launches)
    if not spec.softcap:
        assert own == [["prepare_rows"], [*DECODE, "prepare_rows"]]


@pytest.mark.parametrize("value_dim", [16, 32])
def test_long_even_prompts_go_to_plain_sdpa_with_one_launch(monkeypatch, value_dim):
    monkeypatch.setattr(flash, "MIN_PLAIN_TOKENS", 20)
    spec = LayerSpec(2, 32, exact_format(torch.float16), value_dim=value_dim)
    rows = [torch.randn(40, *shape).half() for shape in ((4, 32), (2, 32), (2, value_dim))]
    with Card() as card:
        (store := KVStore([spec], CUDA)).begin([20, 20], "prefill")
        given, rope = [x.to(CUDA) for x in rows], random_rope(40, 32, True, torch.float16, CUDA)
        with card.counting() as counts:
            out = write_and_attend(*store.operands(0), "prefill", *given, 0.1, rope=rope)
        out, rotated = out.cpu().float(), [x.cpu().split(20) for x in given]
    assert counts.launches == ["prepare_rows"]
    assert "_flash_attention_forward" not in counts.operators
    expected = [dense_attention(*own, 0.1) for own in zip(*rotated, strict=True)]
    assert error(out, torch.cat(expected)) < 2e-3


def test_a_prefills_padding_gets_zeros():
    with Card():
        store = KVStore([LayerSpec(1, 16, exact_format(torch.float16))], CUDA)
        store.begin([5, 2], "prefill")
        layer, batch = store.operands(0)
        rows = torch.randn(3, 10, 1, 16, dtype=torch.float16, device=CUDA)
        for counts, has_history in itertools.product((batch.counts, None), (False, True)):
            known = dataclasses.replace(batch, counts=counts, has_history=has_history)
            out = write_and_attend(layer, known, "prefill", *rows, 0.2).cpu()
            assert out[:7].isfinite().all() and not out[7:].any()


def test_a_long_chunks_scratch_memory_is_bounded(monkeypatch):
    """32K tokens of Qwen3-8B's shape, after a history."""
    from kvcache.kernels.gpu import launches

    sizes, scratch = [], launches._scratch

    def measured(*arguments):
        made = scratch(*arguments)
        sizes.append(sum(x.nbytes for x in made if x is not None))
        return made

    monkeypatch.setattr(launches, "_scratch", measured)
    with Card(has_values=False, processors=132):
        store = KVStore([LayerSpec(8, 128, FORMATS["int4"])], CUDA)
        store.begin([4096], "prefill")
        store.commit()
        store.begin([32768], "prefill")
        rows = [torch.empty(32768, n, 128, dtype=torch.bfloat16, device=CUDA) for n in (32, 8, 8)]
        store.attend(0, *rows, 0.1)
    assert 0 < max(sizes) < 220e6


def test_float16_rows_are_stored_and_read_exactly(page_backend):
    paged = Paged(spec := LayerSpec(1, 32, exact_format(torch.float16)), 1, 100)
    queries, keys, values = torch.randn(3, 100, 1, 32).half()
    assert spec.page_bytes == 64 * 32 * 2 * 2
    if page_backend in native.NATIVE_BACKENDS:
        with pytest.raises(ValueError, match="no float16 pages"):
            paged.append([100], keys.float(), values.float())
        return
    batch = paged.append([100], keys, values)
    places = batch.pool_places(0, 0, torch.arange(100))
    assert torch.equal(paged.layer.keys.get(*places), keys[:, 0].float())
    assert torch.equal(paged.layer.values.get(*places), values[:, 0].float())
    out, _ = attend_partly(paged.layer, batch, queries, 0.3, written=True)
    assert error(out.float(), dense_attention(queries, keys, values, 0.3)) < 5e-4
