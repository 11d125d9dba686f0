"""`cache.save` and `accel.load_cache`."""

import copy
import gc
import json
import pickle
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import accel
from accel.hf.cache import CACHE_KEYWORD
from kvcache.quantization.codecs import BFLOAT16, FLOAT32, Codec
from kvcache.quantization.layout import Pages
from quant import native
from tests import tiny, zoo
from tests.tiny import forward, prefill

FIXTURES = Path(__file__).parents[1] / "fixtures/v1"
SCAN = {"scan": "fathom", "scan_bits": 48, "scan_keys": 128, "scan_from": 300}


def filled(model, tokens=400, rows=2):
    """Padded, read in both modes and cropped, so that no count is a plain one."""
    ids, cache = tiny.ids(rows, tokens), accel.new_cache(model)
    mask = torch.ones_like(ids)
    mask[0, :37] = 0
    prefill(model, ids[:, :-70], cache, attention_mask=mask[:, :-70])
    for part in ids[:, -70:].split(10, 1):
        forward(model, part, cache)
    cache.crop(-1)
    return cache


def again(model, cache, folder):
    cache.save(folder / "cache.safetensors")
    return accel.load_cache(model, folder / "cache.safetensors")


def assert_continue_alike(model, cache, loaded, tokens=150):
    assert loaded.get_seq_length() == cache.get_seq_length()
    assert all(map(torch.equal, loaded.token_ids, cache.token_ids))
    for part in tiny.ids(cache.batch_size, tokens).split(25, 1):
        assert torch.equal(forward(model, part, loaded), forward(model, part, cache))


@pytest.mark.parametrize("holds_keys", [True, False])
@pytest.mark.parametrize("dim", [16, 80])
@pytest.mark.parametrize(
    "codec", [FLOAT32, BFLOAT16, Codec(8), Codec(4), Codec(2), Codec(4, affine=True)], ids=str
)
def test_rows_hold_the_codes_in_the_documented_order(codec, dim, holds_keys):
    pages, other = (Pages.empty(codec, dim, holds_keys, torch.device("cpu")) for _ in range(2))
    pages.grow(3), other.grow(3)
    places = (torch.arange(192) // 64, torch.arange(192) % 64)
    pages.put(*places, torch.randn(192, dim))
    elements, *scales = pages.rows()
    shifts = range(0, 8, codec.bits) if codec.bits < 8 else ()
    codes = torch.cat([elements >> n & 2**codec.bits - 1 for n in shifts] or [elements], 1)
    decoded = codec.decode(codes, *scales) if scales else codes.float()
    assert torch.equal(decoded, pages.get(*places))
    other.set_rows(elements, *scales)
    assert torch.equal(other.data, pages.data)


@pytest.mark.filterwarnings("ignore:.*without calibration")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        *(("llama", {"kv": kv, "recent": 8}) for kv in ("int8", "int4", "int2", "k8v4", "kv4-rl")),
        ("llama", {"kv": "int4"}),
        ("llama", {"kv": "int4", "sinks": 0, "recent": 0}),
        ("qwen2", {"kv": "int4", "recent": 8}),
        ("mistral", {"kv": "int4"}),
        ("gpt2", {"kv": "int4", "recent": 8}),
        ("llama", {"kv": "int4", "recent": 16, "evict": "snapkv", "keep": 0.3}),
        ("qwen2", {"evict": "window", "recent": 16, "keep": 0.3}),
        ("llama", SCAN),
        ("llama", {"kv": "int4", **SCAN}),
    ],
    ids=str,
)
def test_a_loaded_cache_gives_the_same_logits(checkpoint, tmp_path, name, options):
    model = accel.load(checkpoint(name), device="cpu", **options)
    cache = filled(model, 470)
    untouched = copy.deepcopy(cache)
    loaded = again(accel.load(checkpoint(name), device="cpu", **options), cache, tmp_path)
    assert_continue_alike(model, copy.deepcopy(untouched), loaded)
    assert_continue_alike(model, untouched, cache)


@pytest.mark.parametrize("name", ["kvzap", "kvpop", "kvpop-delayed"])
def test_learned_eviction_goes_on_as_it_would_have(tmp_path, name):
    model = accel.load(FIXTURES / "evict" / name, base=FIXTURES / "base", kv="int4", recent=16)
    cache = filled(model, 330)
    assert cache.evicting.held.max() < 300
    assert_continue_alike(model, cache, again(model, cache, tmp_path))


@pytest.mark.parametrize("kind", ["qwen3_5_text", "jamba", "deepseek_v3", "gemma4_text"])
def test_states_latents_and_shared_layers_are_saved(tmp_path, kind):
    model = accel.load(tiny.save(zoo.model(kind), tmp_path / "m"), kv="int8", recent=8)
    cache = filled(model, 120)
    assert_continue_alike(model, cache, again(model, cache, tmp_path), 50)


def test_generate_reads_only_what_the_file_lacks(llama, tmp_path):
    model, ids = accel.load(llama, kv="int4", draft="ngram"), tiny.ids(1, 300)
    prefill(model, ids[:, :280], cache := accel.new_cache(model))
    loaded, read = again(model, cache, tmp_path), []
    model.get_input_embeddings().register_forward_hook(lambda _, x, out: read.append(x[0].numel()))
    answers = [
        model.generate(ids, max_new_tokens=30, **{CACHE_KEYWORD: x}) for x in (loaded, cache)
    ]
    assert torch.equal(*answers) and read[0] == 20


def test_an_empty_cache_and_beams_are_saved(llama, tmp_path):
    model = accel.load(llama, kv="int4", recent=8)
    assert again(model, accel.new_cache(model), tmp_path).get_seq_length() == 0
    (cache := filled(model)).batch_select_indices([1, 1, 0])
    assert_continue_alike(model, cache, again(model, cache, tmp_path))


def test_the_file_is_private_and_holds_only_the_codes(llama, tmp_path):
    model, path = accel.load(llama, kv="int4"), tmp_path / "new" / "cache"
    prefill(model, tiny.ids(1, 1000), cache := accel.new_cache(model))
    cache.save(str(path))
    assert path.stat().st_mode & 0o077 == 0 and [*path.parent.iterdir()] == [path]
    tensors = load_file(path)
    assert tensors["layers.1.keys"].shape == (2 * 1000, 32 // 2)
    assert tensors["layers.1.residual_values"].shape == (2 * 192, 32)


def test_a_failed_save_keeps_the_old_file(llama, tmp_path, monkeypatch):
    model, path = accel.load(llama), tmp_path / "cache"
    filled(model, 120).save(path)
    before = path.read_bytes()

    def half(tensors, staged, metadata):
        staged.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr("accel.io.tensor_files.save_file", half)
    with pytest.raises(accel.AccelError, match=r"cannot write .*No space left"):
        filled(model, 130).save(path)
    assert path.read_bytes() == before and [*tmp_path.iterdir()] == [path]


def test_other_files_and_folders_are_never_replaced(llama, tmp_path):
    cache = filled(model := accel.load(llama), 120)
    save_file({"weight": torch.ones(3)}, path := tmp_path / "model.safetensors")
    (text := tmp_path / "report.txt").write_text("The only copy.")
    for other in (path, text):
        with pytest.raises(accel.AccelError, match="is left alone"):
            cache.save(other)
    assert text.read_text() == "The only copy." and "weight" in load_file(path)
    (empty := tmp_path / "empty").touch()
    cache.save(empty), cache.save(empty)
    assert accel.load_cache(model, empty).get_seq_length() == 119
    with pytest.raises(accel.AccelError, match="cannot write"):
        cache.save(tmp_path / ("x" * 300))
    with pytest.raises(accel.AccelError, match="is a folder"):
        cache.save(tmp_path)
    with pytest.raises(accel.AccelError, match="is not a saved cache"):
        accel.load_cache(model, path)
    with pytest.raises(accel.AccelError, match="there is no file"):
        accel.load_cache(model, tmp_path / "missing")


def test_damage_is_refused(llama, tmp_path):
    model, path = accel.load(llama, kv="int4"), tmp_path / "cache"
    filled(model).save(path)
    whole = path.read_bytes()
    for content in (b"", whole[:5], whole[:200], whole[:-1], pickle.dumps({"a": 1})):
        path.write_bytes(content)
        with pytest.raises(accel.AccelError, match="is truncated"):
            accel.load_cache(model, path)
    flipped = whole[:-9000] + bytes([whole[-9000] ^ 1]) + whole[-8999:]
    for content in (flipped, whole.replace(b'columns\\": 399', b'columns\\": 398')):
        path.write_bytes(content)
        with pytest.raises(accel.AccelError, match="is damaged"):
            accel.load_cache(model, path)
    path.write_bytes(whole.replace(b'format_version\\": 1', b'format_version\\": 2'))
    with pytest.raises(accel.AccelError, match="upgrade accel-llm"):
        accel.load_cache(model, path)


def test_another_model_or_setting_is_refused(checkpoint, llama, tmp_path):
    model, path = accel.load(llama, kv="int4"), tmp_path / "cache"
    filled(model).save(path)
    nudged = tiny.model()
    nudged.model.embed_tokens.weight.data[123, 5] += 0.5
    others = {
        "shape differs": accel.load(checkpoint("qwen3"), kv="int4"),
        "weights or config differ": accel.load(tiny.save(nudged, tmp_path / "m"), kv="int4"),
        "made with kv=int4, and this model has kv=int8": accel.load(llama, kv="int8"),
        "evict=none": accel.load(llama, kv="int4", evict="window"),
    }
    for message, other in others.items():
        with pytest.raises(accel.AccelError, match=message):
            accel.load_cache(other, path)


def test_another_calibration_is_refused(llama, tmp_path):
    (tmp_path / "text").write_text("".join(f"{n * n} is a square. " for n in range(2000)))
    first, second = (
        accel.load(accel.compress(llama, tmp_path / name, kv="int4", data=data))
        for name, data in (("a", None), ("b", tmp_path / "text"))
    )
    assert_continue_alike(first, cache := filled(first), again(first, cache, tmp_path))
    with pytest.raises(accel.AccelError, match="another bundle"):
        accel.load_cache(second, tmp_path / "cache.safetensors")


@pytest.mark.filterwarnings("ignore:running on the")
def test_where_weights_lie_otherwise_the_output_decides(checkpoint, llama, tmp_path):
    model, path = accel.load(llama, kv="int4", recent=8), tmp_path / "cache"
    (cache := filled(model)).save(path)
    ids = tiny.ids(2, 9)
    with native.use_backend(native.REFERENCE):
        expected = forward(model, ids, cache)
        # Without a tokenizer, this one also probes other means.
        tiny.model().save_pretrained(tmp_path / "bare")
        same = accel.load(tmp_path / "bare", kv="int4", recent=8)
        assert same._accel.weights.value != model._accel.weights.value
        assert tiny.error(forward(same, ids, accel.load_cache(same, path)), expected) < 1e-4
        with pytest.raises(accel.AccelError, match="another model"):
            accel.load_cache(accel.load(checkpoint("llama", 1), kv="int4", recent=8), path)


def test_a_cache_does_not_keep_its_model_alive(llama, tmp_path):
    cache = pickle.loads(pickle.dumps(filled(model := accel.load(llama), 120)))
    forward(model, tiny.ids(2, 1), cache)
    cache.save(tmp_path / "cache")
    del model
    gc.collect()
    with pytest.raises(accel.AccelError, match="while the model that made it is loaded"):
        cache.save(tmp_path / "cache")


@pytest.mark.parametrize("name", ["int4", "evicted", "hybrid"])
def test_version_1_opens(name):
    path = FIXTURES / f"caches/{name}.safetensors"
    source, options = {
        "int4": (FIXTURES / "base", {"kv": "int4", "recent": 8}),
        "evicted": (
            FIXTURES / "evict/kvzap",
            {"base": FIXTURES / "base", "kv": "int4", "recent": 16},
        ),
        "hybrid": (FIXTURES / "caches/hybrid", {}),
    }[name]
    with safe_open(path, "pt") as file:
        assert json.loads(file.metadata()["accel_cache"])["format_version"] == 1
    model, expected = accel.load(source, **options), load_file(path.with_stem("expected"))
    logits = forward(model, expected[f"{name}.ids"], accel.load_cache(model, path))
    assert tiny.error(logits[:, -4:], expected[f"{name}.logits"]) < 5e-3
