"""llama.cpp as a peer, against the real library. A `llama-bench` on the PATH is tested too."""

import shutil
import stat

import pytest
import torch
import transformers

import accel
from accel.data.samples import Sample
from accel.errors import AccelError
from accel.io.checkpoint import Checkpoint
from accel.utils.progress import silent
from bench.core import disk_cache, passages
from bench.core.candidates import candidates
from bench.core.log_probs import Passage, plain_log_probs
from bench.engines.llama_cpp import conversion, importance, quantizer
from bench.engines.llama_cpp.engine import Library
from bench.engines.llama_cpp.files import F16, GgufFiles
from bench.engines.llama_cpp.peers import Peers, Request
from bench.engines.llama_cpp.settings import Setting
from tests import tiny
from tests.commands.test_bench import results

pytest.importorskip("llama_cpp", reason="the llama-cpp extra is not installed")
pytestmark = pytest.mark.slow

FOUR_BIT = ["llama.cpp Q4_0", "llama.cpp Q4_K_M", "llama.cpp IQ4_XS"]
SCORING = ("--history", 32, "--scored", 96, "--passages", 1, "--needles", 0, "--kv", "exact")
TIMING = ("--context", 16, "--new-tokens", 2, "--rounds", 2, "--prompt-tokens", 32)
PLAIN = ("--imatrix-data", "none")


@pytest.fixture(autouse=True)
def short_trials(monkeypatch):
    monkeypatch.setattr(importance, "TOKENS", 1024)
    monkeypatch.setattr("bench.engines.llama_cpp.peers.TRIAL_ROUNDS", 1)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its rows fit the K types. A few large inputs give an importance matrix something to find."""
    model = tiny.model(hidden_size=256, intermediate_size=256, head_dim=64, num_hidden_layers=3)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "layernorm" in name:
                parameter[::32] *= 8
            elif "proj" in name:
                parameter *= 0.2
    return tiny.save(model, tmp_path_factory.mktemp("wide"))


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    return tmp_path_factory.mktemp("kept")


def by_name(rows, column="engine"):
    return {row[column]: row for row in rows}


def f16_file(folder, cache_dir):
    checkpoint = Checkpoint.find(folder)
    with disk_cache.opened(cache_dir, checkpoint) as cache:
        return GgufFiles(checkpoint, cache, [Sample("unused")], silent).of(F16)


def family(name):
    if name == "smollm3":
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 5}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
        tokens = {"bos_token_id": None, "eos_token_id": tiny.END, "pad_token_id": tiny.PAD}
        config = transformers.SmolLM3Config(
            vocab_size=tiny.VOCABULARY, initializer_range=0.12, **sizes | heads | tokens
        )
        return transformers.SmolLM3ForCausalLM(config).bfloat16()
    changes = {
        "mistral": {"sliding_window": None},
        "qwen2": {"use_sliding_window": False, "layer_types": None, "hidden_size": 256},
        "qwen3": {"rope_parameters": None},
    }
    return tiny.model(name, **changes.get(name, {}))


@pytest.mark.parametrize("name", ["llama", "llama3", "mistral", "qwen2", "qwen3", "smollm3"])
def test_a_converted_model_predicts_as_in_transformers(tmp_path, name):
    folder, passage = tiny.save(family(name), tmp_path / "model"), Passage(tiny.ids(140), 100)
    with Library() as library:
        engine = library.engine(f16_file(folder, tmp_path / "kept").path, Setting(), (), 140)
        actual = engine.log_probs(passage)
    assert tiny.error(actual, plain_log_probs(tiny.plain(folder), passage)) < 0.005


def test_a_wrong_conversion_is_refused_and_not_kept(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "PAIRS_NEIGHBOURS", ())
    with pytest.raises(AccelError, match="even in F16"):
        f16_file(llama, tmp_path)
    assert not list(tmp_path.iterdir())


def test_quality_scores_the_4_bit_types_and_keeps_their_files(run, wide, kept, monkeypatch):
    command = ("quality", wide, *SCORING, "--llama-cpp", "--cache-dir", kept)
    found = results(run, *command)
    rows = by_name(found["divergence"], "setting")
    assert list(rows) == ["accel exact", *FOUR_BIT, "llama.cpp F16"]
    assert all(rows[name]["kl"] > 30 * rows["llama.cpp F16"]["kl"] for name in FOUR_BIT)
    assert [rows[name]["layer_bits"] for name in ("accel exact", FOUR_BIT[0])] == [16, 4.5]
    assert 4.25 <= rows[FOUR_BIT[2]]["layer_bits"] < 4.5 < rows[FOUR_BIT[1]]["layer_bits"]
    assert "Q4_K" in by_name(found["peer_files"], "type")["Q4_K_M"]["layer_types"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in kept.iterdir()} == {0o600}

    monkeypatch.delattr(quantizer, "quantize")
    monkeypatch.delattr(conversion, "write")
    assert results(run, *command) == found


def test_the_importance_matrix_lowers_the_kl(run, wide, kept):
    command = ("quality", wide, *SCORING, "--llama-type", "q4_0", "--cache-dir", kept)
    weighted, plain = (results(run, *command, *more)["divergence"][1] for more in ((), PLAIN))
    assert weighted["kl"] < 0.8 * plain["kl"]


def test_a_fallback_is_announced(run, tmp_path):
    folder = tiny.save(tiny.model(hidden_size=64, intermediate_size=256), tmp_path)
    result = run("accel-bench", "quality", folder, *SCORING, "--llama-type", "IQ3_S", *PLAIN)
    assert result.code == 0, result.err
    assert "12 of the 14 matrices of llama.cpp's IQ3_S fall back to IQ4_NL" in result.err


def test_speculation_is_timed_beside_its_lookup_and_draft_model(run, wide, kept):
    sizes = ("--task", "prose", "--rounds", 1, "--answer-tokens", 24, "--no-transformers")
    options = ("--draft", wide, "--llama-type", "F16", "--cache-dir", kept)
    rows = by_name(results(run, "speed", wide, *sizes, *options)["speculation"])
    assert rows["llama.cpp F16"]["tokens_per_pass"] == 1
    assert rows["llama.cpp F16, Q8_0 draft model"]["tokens_per_pass"] > 2.5
    assert "llama.cpp F16, lookup of 10" in rows
    assert rows["accel exact, drafter and ngram"]["over_best_llama_cpp"]["median"] > 0


def test_speed_shows_kl_and_size_beside_each_engine(run, wide, kept, tmp_path):
    bundle = accel.compress(wide, tmp_path / "b", weights="int4", calibration_tokens=0)
    options = ("--llama-cpp", "--cache-dir", kept, "--passages", 1)
    found = results(run, "speed", wide, bundle, *TIMING, *options, "--no-transformers")
    scored = results(run, "quality", wide, bundle, *options, "--needles", 0)["divergence"]
    for table in ("decoding", "prefill"):
        rows = by_name(found[table])
        assert list(rows) == [row["setting"] for row in scored]
        assert list(rows)[2:] == FOUR_BIT
        for column in ("kl", "weight_bytes", "layer_bits"):
            assert [row[column] for row in rows.values()] == [row[column] for row in scored]
        assert max(rows[name]["over_best_llama_cpp"]["median"] for name in FOUR_BIT) >= 1


def test_document_scores_llama_cpp_on_the_same_answers(run, wide, kept):
    options = ("--context", 100, "--answer-tokens", 8, "--rounds", 1, "--cache-dir", kept)
    types = ("--llama-type", "F16", "--llama-type", "Q4_0")
    rows = by_name(results(run, "document", wide, *options, *types)["document"])
    dense, packed = rows["llama.cpp F16"], rows["llama.cpp Q4_0"]
    assert 0 < dense["kl"] < packed["kl"]
    assert (dense["layer_bits"], packed["layer_bits"]) == (16, 4.5)
    assert dense["over_llama_cpp_f16"]["median"] == 1


@pytest.mark.skipif(not shutil.which("llama-bench"), reason="no llama-bench is on the PATH")
def test_a_real_llama_bench_takes_turns_with_the_others(run, wide, kept):
    options = ("--llama-bench", "llama-bench", "--llama-type", "Q4_0", "--cache-dir", kept)
    found = results(run, "speed", wide, *TIMING, *options, "--passages", 1, "--no-transformers")
    for table in ("decoding", "prefill"):
        *_, library, program = found[table]
        assert (library["engine"], program["engine"]) == (FOUR_BIT[0], "llama-bench Q4_0")
        assert library["kl"] == program["kl"]
        assert program["tokens_per_second"]["low"] > 0


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", ("--llama-type", "Q9"), "no type Q9; choose from"),
        ("llama", ("--llama-cpp", "--imatrix-data", "{scored}"), "overlaps prose, which is scored"),
        ("llama", ("--llama-cpp", "--imatrix-data", "nowhere.txt"), "no file or folder"),
        ("llama", ("--llama-cpp", "--cache-dir", "{scored}"), "not a writable folder"),
        ("gpt2", ("--llama-cpp",), "it takes only llama, mistral, smollm3"),
        ("mistral", ("--llama-cpp",), "it has sliding windows"),
        ("qwen3", ("--llama-cpp",), "it has yarn RoPE"),
    ],
)
def test_what_cannot_be_measured_gets_one_line(run, checkpoint, tmp_path, name, options, message):
    (scored := tmp_path / "scored.txt").write_text(passages.language_reference()[5000:9000])
    filled = [option.format(scored=scored) for option in options]
    run("accel-bench", "quality", checkpoint(name), *SCORING, *filled).assert_one_line(message)


def test_the_quantizers_own_refusal_is_passed_on(run, wide, kept):
    options = ("--llama-type", "IQ2_XXS", "--cache-dir", kept, *PLAIN)
    result = run("accel-bench", "quality", wide, *SCORING, *options)
    result.assert_one_line("llama.cpp cannot write IQ2_XXS")
    assert "matrix" in result.err
    assert not list(kept.glob("*IQ2_XXS*"))


@pytest.mark.filterwarnings("ignore:.* ruins this model")
def test_text_that_only_accel_has_calibrated_on_is_announced(wide, tmp_path):
    (data := tmp_path / "text.txt").write_text(" ".join(map(str, range(2000))))
    bundle = accel.compress(wide, tmp_path / "b", weights="int4", data=data, calibration_tokens=512)
    chosen = candidates([str(bundle)], {})
    with disk_cache.opened(None, chosen[0].checkpoint) as cache:
        Peers(Request(True, data=str(data)), chosen, (), cache, silent)
        with pytest.warns(accel.AccelWarning, match="give it as --imatrix-data"):
            Peers(Request(True), chosen, (), cache, silent)
