"""The key scan in the transformers host, on tiny random models."""

import contextlib
import copy
import math
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

import accel
from accel.config.scan import ScanSettings
from accel.hf.cache import CACHE_KEYWORD
from accel.hf.model import runtime_of
from accel.io.checkpoint import Checkpoint
from accel.runtime.scanning import can_start, start_length
from bench.scan.plans import ExactIndex
from kvcache.calibration.rope import Rope
from kvcache.quantization import planes
from kvcache.sparse.basis import KeyBasis, moment_of
from kvcache.sparse.index import KeyIndex
from kvcache.sparse.memory import HostMemory
from kvcache.sparse.scanner import Scanner
from quant.kernels.rope import rotate
from tests import backends, tiny
from tests.drafting.scripted import Oracle, draft_with
from tests.eviction.test_host import generated, in_pieces, prompts_of
from tests.tiny import error, forward

FIXTURES = Path(__file__).parents[1] / "fixtures/v1"


def scanning(source, **options):
    sizes = {"scan_bits": 48, "scan_keys": 128, "scan_from": 300}
    return accel.load(source, scan="fathom", device="cpu", **sizes | options)


@contextlib.contextmanager
def choices():
    """Gives each choice's rows `[query_heads, keys]`, by layer and position."""
    made, choose = {}, KeyIndex.choose

    def noted(index, queries, position, *others):
        chosen = choose(index, queries, position, *others)
        made[index.layer, position] = chosen.flatten(0, 1).long()
        return chosen

    with mock.patch.object(KeyIndex, "choose", noted):
        yield made


@torch.no_grad()
def masked_logits(source, ids, made):
    def attention(module, queries, keys, values, unused, scaling=None, sliding_window=None, **more):
        age = torch.arange(keys.shape[2])[:, None] - torch.arange(keys.shape[2])
        mask = ((age >= 0) & (age < (sliding_window or len(age)))).repeat(queries.shape[1], 1, 1)
        for (layer, position), chosen in made.items():
            if layer == module.layer_idx:
                mask[:, position] = torch.zeros_like(mask[:, 0]).scatter(1, chosen, True)
        out = F.scaled_dot_product_attention(
            queries, keys, values, mask, scale=scaling, enable_gqa=True
        )
        return out.transpose(1, 2).contiguous(), None

    transformers.AttentionInterface.register("chosen", attention)
    plain = tiny.plain(source)
    plain.set_attn_implementation("chosen")
    return plain(ids, use_cache=False).logits


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "gemma3", "gpt2"])
def test_logits_are_those_of_attention_to_the_chosen_keys(checkpoint, name, monkeypatch):
    """It starts dense, moves to the host within a block, and has a later turn."""
    monkeypatch.setattr("kvcache.sparse.offload.HISTORY_TOKENS", 150)
    model, ids = scanning(checkpoint(name)), tiny.ids(1, 520)
    with choices() as made:
        logits = in_pieces(model, ids, accel.new_cache(model), [280, 10, 20, *[1] * 50, 140, 20])
    assert_close(logits, masked_logits(checkpoint(name), ids, made), atol=2e-4, rtol=0)
    assert {position for _, position in made} == {*range(299, 360), *range(500, 520)}
    for (_, position), chosen in made.items():
        for own in map(set, chosen.tolist()):
            assert len(own) == 128 and max(own) == position
            assert own >= {0, 1, 2, 3, *range(position - 31, position)}


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_more_bits_come_closer_to_exact_top_k(checkpoint, name):
    ids, most = tiny.ids(1, 920), 4 * tiny.CONFIGS[name][1].get("head_dim", 32)

    def logits(bits, kind=None):
        model = scanning(checkpoint(name), scan_bits=bits)
        if kind:
            runtime_of(model).scan = replace(runtime_of(model).scan, method=kind)
        return tiny.decoded_logits(model, ids, 900)

    exact = logits(2, ExactIndex)
    few, some, many = (error(logits(bits), exact) for bits in (most // 32, most // 4, most))
    assert many < some < few
    assert many < few / 3


@pytest.mark.parametrize("kv", ["exact", "int8", "int4", "kv4-rl"])
def test_a_scan_that_takes_nearly_every_key_is_nearly_dense(llama, kv):
    ids = tiny.ids(1, 502)
    dense = tiny.decoded_logits(accel.load(llama, kv=kv), ids, 490)
    with choices() as made:
        sparse = tiny.decoded_logits(scanning(llama, kv=kv, scan_keys=500, scan_from=500), ids, 490)
    assert len(made) == 2 * 3
    assert error(sparse, dense) < (0.02 if "4" in kv else 0.002)


@pytest.mark.parametrize("kv", ["exact", "int8"])
def test_padded_rows_match_their_solo_runs_with_drafts_or_without(llama, kv):
    model, prompts = scanning(llama, kv=kv), prompts_of(20, 250, 700)
    alone = [generated(model, [prompt], 100)[0] for prompt in prompts]
    assert generated(model, prompts, 100) == alone
    assert alone[2] != generated(accel.load(llama, kv=kv), prompts[2:], 100)[0]
    answers = [prompt + answer for prompt, answer in zip(prompts, alone, strict=True)]
    draft_with(model, Oracle(answers, wrong=lambda row, slot: slot == 3 + 10 * row))
    assert generated(model, prompts, 100) == alone
    assert accel.stats(model).target_passes < 70


@pytest.mark.parametrize("kv", ["exact", "int8"])
def test_copies_and_crops_leave_no_trace(llama, kv):
    model, ids = scanning(llama, kv=kv, recent=0), tiny.ids(2, 600)
    ids[1, :400] = ids[0, :400]
    cache = accel.new_cache(model)
    forward(model, ids[:1, :400], cache)
    solo = copy.deepcopy(cache)
    in_pieces(model, tiny.ids(1, 190), cache, 10)
    cache.crop(400)
    cache.batch_repeat_interleave(2)
    both = in_pieces(model, ids[:, 400:], cache, 20)
    assert_close(both[1:], in_pieces(model, ids[1:, 400:], solo, 20), atol=2e-4, rtol=0)


def test_beams_work_and_say_that_they_are_slow(llama):
    model, ids = scanning(llama, scan_keys=319, scan_from=319), tiny.ids(1, 310)
    options = {"num_beams": 3, "max_new_tokens": 11, "eos_token_id": None}
    with pytest.warns(accel.AccelWarning, match="beams are slow"):
        assert torch.equal(
            model.generate(ids, **options), tiny.plain(llama).generate(ids, **options)
        )


@pytest.mark.skipif(backends.HAS_GPU, reason="it runs a model on the CPU, in the interpreter")
def test_the_triton_backends_give_the_same_logits(llama):
    model, ids = scanning(llama, scan_bits=8), tiny.ids(1, 302)
    cache = accel.new_cache(model)
    forward(model, ids[:, :300], cache)
    with backends.running_in("reference"):
        expected = forward(model, ids[:, 300:], copy.deepcopy(cache))
    with backends.running_in(backends.TRITON):
        assert error(forward(model, ids[:, 300:], cache), expected) < 1e-4


@pytest.mark.parametrize("is_mapped", [False, True])
def test_appending_never_moves_the_store_and_bytes_grow_in_line(tmp_path, is_mapped):
    source = tiny.save(
        tiny.model(max_position_embeddings=20000, num_hidden_layers=1), tmp_path / "m"
    )
    model = scanning(source, **{"scan_dir": tmp_path} if is_mapped else {})
    cache, places = accel.new_cache(model), set()
    for _ in range(4):
        in_pieces(model, tiny.ids(1, 4200), cache, [4196, 4])
        store, length = cache.store, cache.get_seq_length()
        places.add(
            (store.offloaded[0].rows(0, 1).data_ptr(), store.scanner.indexes[0][0].store.data_ptr())
        )
        needed = length * 2 * 2 * 32 * 4 + planes.store_bytes(length, 2, 32)
        assert needed <= cache.nbytes < needed + 150_000
    assert len(places) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["m"]
    if Path("/proc/self/maps").exists():
        assert (f"{tmp_path}/#" in Path("/proc/self/maps").read_text()) == is_mapped


@pytest.mark.parametrize("is_mapped", [False, True])
def test_too_little_room_is_refused_before_any_layer_runs(llama, tmp_path, is_mapped):
    model = scanning(llama, **{"scan_dir": tmp_path} if is_mapped else {})
    cache, ids, layer = accel.new_cache(model), tiny.ids(1, 900), mock.Mock(return_value=None)
    forward(model, ids[:, :100], cache)
    expected = forward(model, ids[:, 100:], copy.deepcopy(cache))
    with (
        mock.patch("kvcache.sparse.memory.free_memory", return_value=10**6),
        mock.patch("shutil.disk_usage", return_value=mock.Mock(free=10**6)),
        model.model.layers[0].register_forward_pre_hook(layer),
        pytest.raises(accel.AccelError, match="the disk of" if is_mapped else "memory has 0.001"),
    ):
        model.generate(ids, max_new_tokens=1, **{CACHE_KEYWORD: cache})
    assert not layer.called
    assert torch.equal(forward(model, ids[:, 100:], cache), expected)


def test_more_than_the_machine_has_is_refused(tmp_path):
    for memory in (HostMemory(), HostMemory(tmp_path)):
        memory.check_room(1 << 20)
        with pytest.raises(ValueError, match=r"needs 1\.15e"):
            memory.check_room(1 << 60)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"scan_bits": 137}, "more than the 136 bits that a key of 32 channels has"),
        ({"scan_bits": 1}, "scan_bits must be"),
        ({"scan_bits": 64.0}, "scan_bits must be"),
        ({"scan_keys": 100}, "scan_keys must be"),
        ({"scan_keys": 400}, "scan_from must be at least"),
        ({"scan_dir": "/no/such/folder"}, "writable folder"),
        ({"evict": "window"}, "do not go together"),
    ],
)
def test_bad_options_are_refused_before_the_model_loads(llama, given, message):
    with (
        mock.patch("accel.hf.loading.load_exact") as load,
        pytest.raises(accel.AccelError, match=message),
    ):
        scanning(llama, **given)
    assert not load.called


def test_a_scan_that_cannot_pay_says_so_and_stays_dense(llama):
    with pytest.warns(accel.AccelWarning, match="attention stays dense"):
        model = accel.load(llama, scan="fathom")
    ids = tiny.ids(1, 700)
    assert torch.equal(*(tiny.decoded_logits(own, ids, 690) for own in (model, accel.load(llama))))
    with pytest.raises(accel.AccelError, match="scan_bits applies to a scan"):
        accel.load(llama, scan_bits=64)


def test_a_gpu_scans_only_where_its_own_memory_loses(llama, card):
    spec, gpu = Checkpoint.find(llama).model_spec, torch.device("cuda")
    layer = replace(spec.layers[0], query_heads=32, kv_heads=8, head_dim=128, value_dim=128)
    spec = replace(spec, layers=(layer,) * 36, context=1 << 20)

    def start(is_offloaded, device=gpu, **settings):
        return start_length(ScanSettings(**settings), spec, is_offloaded, device)

    assert (start(True, torch.device("cpu")), start(False, torch.device("cpu"))) == (10240, 184320)
    assert spec.bfloat16_bytes(start(True)) == pytest.approx(40 << 30, rel=1e-4)
    assert start(False, scan_bits=4) < start(False, scan_bits=8) < start(False) == math.inf
    assert start(False, scan_from=600) == 600
    with pytest.warns(accel.AccelWarning, match="a GPU reads its own memory faster"):
        assert not can_start(ScanSettings(), spec, False, gpu)


def test_a_basis_from_early_tokens_holds_at_late_positions():
    frequencies, keys = 1e4 ** -(torch.arange(8) / 8), torch.randn(8000, 1, 16) + 3
    angles = torch.outer(torch.arange(8000.0), frequencies).repeat(1, 2)
    keys = rotate(keys, angles.cos(), angles.sin())
    errors = []
    for known in (Rope.in_halves(frequencies), None):
        basis = KeyBasis.of(moment_of(keys[:500], torch.arange(500), known, 8000), True)
        errors.append((basis.keys(keys).square().mean(0) / basis.variances).log().abs().max())
    assert errors[0] < 0.3 < 1 < errors[1]


def test_a_bundle_brings_its_basis_and_settings(llama, tmp_path):
    folder = accel.compress(
        llama, tmp_path / "b", scan="fathom", scan_keys=200, scan_from=250, kv="int4"
    )
    model, ids = accel.load(folder, scan_bits=100), tiny.ids(1, 700)
    scan = runtime_of(model).scan
    assert (scan.bits, scan.keys, scan.start, len(scan.bases)) == (100, 200, 250, 2)
    dense = tiny.decoded_logits(accel.load(folder, scan="none"), ids, 690)
    own = tiny.decoded_logits(scanning(llama, kv="int4", scan_bits=100, scan_keys=200), ids, 690)
    assert 0 < error(tiny.decoded_logits(model, ids, 690), dense) < error(own, dense) * 1.2
    (folder / "scan.safetensors").write_bytes(b"")
    with pytest.raises(accel.AccelError, match="truncated or altered"):
        accel.load(folder)


def test_a_scan_bundle_of_format_1_still_opens():
    scan = runtime_of(accel.load(FIXTURES / "scan", device="cpu")).scan
    assert (scan.bits, scan.keys, scan.start) == (24, 128, 300)
    stored = load_file(FIXTURES / "scan/scan.safetensors")
    assert_close(scan.bases[1].tensors(), {name: tensor[1] for name, tensor in stored.items()})


def test_a_crop_takes_the_old_texts_basis_with_it_and_padding_alone_passes(llama):
    model, ids = scanning(llama, scan_bits=16), tiny.ids(1, 400)
    cache = accel.new_cache(model)
    forward(model, tiny.ids(1, 315), cache)
    forward(model, ids[:, :1], cache, attention_mask=torch.zeros(1, 1))
    cache.crop(-316)
    expected = in_pieces(model, ids, accel.new_cache(model), [390, 10])
    assert_close(in_pieces(model, ids, cache, [390, 10]), expected)


def test_a_served_request_without_room_for_planes_stays_dense(llama):
    runtime, refusals = runtime_of(scanning(llama)), []
    scanner = Scanner(accel.new_cache(accel.load(llama)).store.specs, runtime.scan, refusals.append)
    with mock.patch("kvcache.sparse.memory.free_memory", return_value=600_000):
        scanner.begin([1, 2], [500, 500], [1, 1])
        assert not scanner.is_dense
        scanner.begin([2], [501], [1])
    assert scanner.is_dense and len(refusals) == 1
