"""Training, storing and choosing a policy."""

import functools
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import accel
from accel.compression.stages.eviction import EvictionPart
from accel.data import recall
from accel.hf.model import runtime_of
from accel.io.bundle import Bundle
from bench.quality import needles
from kvcache.eviction.policy import Tokens
from tests import tiny

FIXTURES = Path(__file__).parents[1] / "fixtures/v1"
SCORERS = ["kvzap", "kvzap-linear", "kvpop", "kvpop-delayed"]
QUICK = {"train_tokens": 2048, "device": "cpu"}


@pytest.fixture(scope="module")
def bundle(llama, tmp_path_factory):
    @functools.cache
    def make(evict="kvzap", **more):
        return accel.compress(
            llama, tmp_path_factory.mktemp("b") / evict, evict=evict, **QUICK, **more
        )

    return make


def stored(folder):
    return EvictionPart.of(Bundle.open(folder))


def held(model, tokens=900):
    cache = accel.new_cache(model)
    tiny.prefill(model, tiny.ids(1, tokens), cache)
    return cache.store.held


@pytest.mark.parametrize("evict", SCORERS)
def test_a_trained_scorer_keeps_what_is_asked_for(bundle, evict):
    assert held(accel.load(bundle(evict))).mean() == pytest.approx(132 + 768 / 4, rel=0.15)
    assert held(accel.load(bundle(evict), keep=0.5, recent=16)).mean() == pytest.approx(
        460, rel=0.15
    )
    assert (held(accel.load(bundle(evict), kv_budget=200, kv="int4")) == 200 + 900 % 64).all()
    assert accel.new_cache(accel.load(bundle(evict), evict="none")).evicting is None


@pytest.mark.parametrize(("name", "evict"), [("gpt2", "kvzap"), ("gemma3", "kvpop-delayed")])
@pytest.mark.slow
def test_other_architectures_train_and_combine_with_packing(checkpoint, tmp_path, name, evict):
    packing = {"kv": "int4", "head": "int4", "recent": 40, "kv_budget": 64}
    model = accel.load(accel.compress(checkpoint(name), tmp_path, evict=evict, **packing, **QUICK))
    assert (held(model, 640) == 64).all()
    assert str(runtime_of(model).parts.kv.settings) == "int4 balanced"


def test_a_baseline_needs_no_model_and_a_scorer_can_be_borrowed(llama, bundle, tmp_path):
    folder = accel.compress(llama, tmp_path / "a", evict="key-norm", kv_budget=150)
    assert not list(folder.glob("*.safetensors"))
    assert (held(accel.load(folder), 640) == 150).all()
    copied = stored(accel.compress(llama, tmp_path / "b", evict=bundle("kvpop"), keep=0.5))
    assert str(copied.settings) == "kvpop 0.5"
    assert_close(copied.policy.weights, stored(bundle("kvpop")).policy.weights)


def published(folder, width, **changes):
    """The modules of NVIDIA's KVzapModel, saved under their names."""

    def module():
        if not width:
            return nn.Linear(72, 2)
        return nn.Sequential(nn.Linear(72, width), nn.GELU(), nn.Linear(width, 2))

    model = nn.ModuleDict({"layers": nn.ModuleList(module() for _ in range(2))})
    config = {"model_type": "kvzap", "input_dim": 72, "output_dim": 2, "n_modules": 2}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"hidden_dim": width} | changes))
    save_file(model.state_dict(), folder / "model.safetensors")
    return model


@pytest.mark.parametrize("width", [None, 9])
def test_a_published_scorer_loads_directly_and_into_a_bundle(llama, tmp_path, width):
    modules, x = published(tmp_path / "s", width)["layers"], torch.randn(2, 5, 72)
    expected = torch.stack([module(own).T for module, own in zip(modules, x, strict=True)])
    made = accel.compress(llama, tmp_path / "b", evict=tmp_path / "s", device="cpu")
    assert stored(made).policy.quantiles is not None
    for model in (accel.load(llama, evict=tmp_path / "s"), accel.load(made)):
        assert_close(
            runtime_of(model).parts.eviction.policy.features(Tokens(x, x, x))[..., 0], expected
        )
        assert held(model).mean() == pytest.approx(132 + 768 / 4, rel=0.15)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t.pop("layers.1.2.bias"), "lacks the tensor 'layers.1.2.bias'"),
        (lambda t: t["layers.0.0.weight"].fill_(torch.nan), "layers.0.0.weight is empty or not"),
        (lambda t: t.update({f"layers.{i}.0.weight": torch.ones(9, 8) for i in (0, 1)}), "not fit"),
    ],
)
def test_a_damaged_published_scorer_is_refused(llama, tmp_path, spoil, message):
    tensors = published(tmp_path / "s", 9).state_dict()
    spoil(tensors)
    save_file(tensors, tmp_path / "s/model.safetensors")
    with pytest.raises(accel.AccelError, match=message):
        accel.load(llama, evict=tmp_path / "s")


def test_a_scorer_for_another_model_is_refused(checkpoint, llama, bundle, tmp_path):
    published(tmp_path / "s", 9, n_modules=36)
    for source, given in (
        (llama, {"evict": tmp_path / "s"}),
        (checkpoint("llama", 1), {"evict": bundle()}),
        (bundle(), {"base": checkpoint("llama", 1)}),
    ):
        with pytest.raises(accel.AccelError, match="made for another model"):
            accel.load(source, **given)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"evict": "window", "kv_budget": 131}, "below the 4 sinks and 128 recent tokens"),
        ({"evict": "window", "kv_budget": 140, "kv": "kv4-rl"}, "below the 16 sinks"),
        ({"evict": "window", "keep": 0}, "keep must be"),
        ({"evict": "window", "keep": 25}, "keep must be"),
        ({"evict": "window", "keep": float("nan")}, "keep must be"),
        ({"evict": "window", "kv_budget": 200.0}, "kv_budget must be"),
        ({"evict": "window", "keep": 0.5, "kv_budget": 200}, "not both"),
        ({"keep": 0.5}, "choose a policy with evict"),
        ({"evict": "h2o"}, "unknown evict 'h2o'"),
        ({"evict": "kvzap"}, "needs a trained scorer"),
        ({"evict": "/no/such/scorer"}, "there is no folder"),
    ],
)
def test_bad_options_are_refused_at_load(llama, given, message):
    with pytest.raises(accel.AccelError, match=message):
        accel.load(llama, **given)


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("mistral", {"evict": "kvzap"}, "every layer has a sliding window"),
        ("llama", {"evict": "kvpop", "recent": 600}, "may take half"),
        ("llama", {"evict": "kvzap", "train_tokens": 5}, "train_tokens must be"),
        ("llama", {"train_tokens": 5000}, "train_tokens applies"),
        ("llama", {"evict": "window", "data": __file__}, "window needs no calibration"),
    ],
)
def test_compress_refuses_before_it_works(checkpoint, tmp_path, name, given, message):
    with pytest.raises(accel.AccelError, match=message):
        accel.compress(checkpoint(name), tmp_path / "b", **given)
    assert not list(tmp_path.iterdir())


def test_a_damaged_bundle_is_refused(bundle, tmp_path):
    folder = shutil.copytree(bundle(), tmp_path / "b")
    (folder / "evict.safetensors").write_bytes((folder / "evict.safetensors").read_bytes()[:-4])
    with pytest.raises(accel.AccelError, match=r"evict\.safetensors is truncated"):
        accel.load(folder)


def test_the_users_text_is_trained_on_and_topped_up(llama, tmp_path):
    (tmp_path / "own.txt").write_text("Some text of the user's own. " * 20)
    with pytest.warns(accel.AccelWarning, match="own text is added"):
        accel.compress(llama, tmp_path / "b", evict="kvpop", data=tmp_path / "own.txt", **QUICK)
    assert Bundle.open(tmp_path / "b").manifest["parts"]["evict"]["training"]["source"] == "own.txt"


def test_training_text_asks_for_facts_from_far_back():
    tokenizer = tiny.tokenizer()
    writer = recall.Writer(tokenizer, [tokenizer("x" * 3000).input_ids])
    text = tokenizer.decode(writer.with_questions(2048)[0])
    answers = re.findall(r"\n[A-Z][^\n]*?[?.]( [^\n]+\.)\nIt said", text[1536:])
    assert len(answers) >= 3
    assert all(answer in text[:1536] for answer in answers)
    ids, first, second = writer.repeated(300)[0]
    assert ids[first.start : first.stop] == ids[second.start :]
    assert recall.REPEAT in tokenizer.decode(ids[first.stop : second.start])


def test_the_benchmarks_needles_are_not_in_the_training_text():
    words = set(re.findall(r"\w{4,}", str((recall.FACTS, recall.THINGS)).lower()))
    planted = str((list(needles.KINDS), needles.NAMES, "question answer")).lower()
    assert not words & set(re.findall(r"\w{4,}", planted))


@pytest.mark.parametrize("evict", SCORERS)
def test_scorers_of_format_1_still_score_the_same(evict):
    expected = load_file(FIXTURES / "evict/expected.safetensors")
    cache = accel.new_cache(model := accel.load(FIXTURES / "evict" / evict, device="cpu"))
    policy = cache.store.policy
    notes = policy.features(Tokens(*(expected[name] for name in Tokens._fields)))
    assert_close(
        policy.score(notes, None, 8 * bool(policy.memory_size))[0],
        expected[evict],
        atol=1e-3,
        rtol=1e-4,
    )
    assert held(model).max() < 700


@pytest.mark.parametrize("evict", SCORERS)
def test_scorers_of_format_1_still_give_the_same_logits(evict, monkeypatch):
    """They were recorded with scores in float32. Rounding those breaks KVzap's ties otherwise."""
    if "kvzap" in evict:
        monkeypatch.setattr("kvcache.eviction.state.SCORE_DTYPE", torch.float32)
    expected = load_file(FIXTURES / "evict/logits.safetensors")
    model = accel.load(FIXTURES / "evict" / evict, device="cpu")
    logits = tiny.decoded_logits(model, expected["ids"], 200)
    assert_close(logits[0, -1], expected[evict], atol=1e-3, rtol=0)
