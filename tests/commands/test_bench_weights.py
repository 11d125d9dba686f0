"""Benchmarks of packed weights, and the parts of the llama.cpp peer that need no llama.cpp."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

import accel
from accel.compression.weights.dense_checkpoint import DenseCheckpoint
from accel.data.samples import Sample
from accel.errors import AccelError
from accel.io.checkpoint import Checkpoint
from accel.utils.progress import silent
from bench.core import disk_cache, log_probs
from bench.core.candidates import candidates
from bench.core.reference import streamed_float32
from bench.engines.llama_cpp import importance, peers
from bench.engines.llama_cpp.llama_bench import LlamaBench
from bench.engines.llama_cpp.settings import Setting
from bench.speed import passes
from tests import tiny
from tests.commands.test_bench import results

pytestmark = pytest.mark.filterwarnings("ignore:.* ruins this model")

SCORING = ("--history", 8, "--scored", 64, "--passages", 1, "--needles", 0)
# The flags by which llama.cpp's and ik_llama.cpp's programs differ.
MAINLINE = "-p, --n-prompt <n>  -n, --n-gen <n>  -d, --n-depth <n>  --repack <0|1>"
IK = "-p, --n-prompt <n>  -n, --n-gen <n>  -gp <pp,tg>  -rtr, --run-time-repack <0|1>"


@pytest.fixture(scope="module")
def even(tmp_path_factory):
    """Its matrices need no padding, so their bits are the format's own."""
    model = tiny.model(hidden_size=128, intermediate_size=128, num_key_value_heads=4)
    return tiny.save(model, tmp_path_factory.mktemp("even"))


@pytest.fixture(scope="module")
def packed(even, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    return {
        name: accel.compress(even, folder / name, weights=name, calibration_tokens=0)
        for name in ("int3", "int4", "nvfp4")
    }


def test_each_format_is_named_with_its_bits(run, even, packed):
    rows = results(run, "quality", even, *packed.values(), *SCORING)["divergence"]
    dense, int3, int4, nvfp4 = rows
    assert [row["setting"].split()[2] for row in rows[1:]] == list(packed)
    assert (dense["layer_bits"], int4["layer_bits"], nvfp4["layer_bits"]) == (16, 4.25, 4.5)
    # A rotation has a float32 for each input.
    assert int3["layer_bits"] == 3.25 + 32 / 128 * ("rotated" in int3["setting"])
    assert dense["kl"] < 1e-6 < int4["kl"] < int3["kl"]


@pytest.mark.slow
def test_low_rank_counts_a_shared_factor_once(run, even, tmp_path):
    options = {"low_rank": 0.8, "weights": "rrq", "calibration_tokens": 1024}
    bundle = accel.compress(even, tmp_path / "b", **options)
    rows = results(run, "quality", bundle, "--plain-rounding", *SCORING)["divergence"]
    factored, whole = rows
    assert "low-rank" in factored["setting"]
    assert "low-rank" not in whole["setting"]
    weights = 2 * 7 * 128 * 128
    saved = (whole["layer_bits"] - factored["layer_bits"]) * weights / 8
    assert saved == pytest.approx(whole["weight_bytes"] - factored["weight_bytes"])


def test_activation_bits_are_an_axis_of_packed_sources(run, even, packed):
    widths = ("--activation-bits", 8, "--activation-bits", 16)
    rows = results(run, "quality", even, packed["int4"], *widths, *SCORING)["divergence"]
    assert [row.get("activation_bits") for row in rows] == [None, 8, 16]
    assert rows[1]["kl"] != rows[2]["kl"]
    run("accel-bench", "quality", even, *widths).assert_one_line("needs a source with quantized")


def test_a_prompt_and_passes_are_timed_beside_16_bits(run, even, packed, monkeypatch, tmp_path):
    seen, forward = set(), passes._forward

    def noted(model, passage, cache):
        before = cache.get_seq_length()
        forward(model, passage, cache)
        seen.add((before, cache.get_seq_length()))

    monkeypatch.setattr(passes, "_forward", noted)
    sizes = ("--context", 20, "--new-tokens", 2, "--rounds", 2, "--prompt-tokens", 64)
    widths = ("--pass-tokens", 16, "--pass-tokens", 8, "--no-transformers")
    found = results(run, "speed", even, packed["int4"], *sizes, *widths, "-o", tmp_path / "r.json")
    assert seen == {(20, 21), (20, 28), (20, 36)}
    assert [row["tokens"] for row in found["passes"]] == [1, 8, 16] * 2
    assert found["passes"][0]["over_one_token"]["median"] == 1
    for table in ("decoding", "prefill"):
        dense, int4 = found[table]
        assert dense["over_16_bit_accel"]["median"] == 1 != int4["over_16_bit_accel"]["median"]
    assert run("accel-bench", "report", tmp_path / "r.json", "-o", tmp_path / "r.html").code == 0
    assert "Prompt speed" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_llama_cpp_gets_the_type_of_the_nearest_size(even, packed):
    chosen = candidates([str(even), *map(str, packed.values())], {})
    assert peers.nearest(chosen) == ["IQ3_XS", "IQ4_XS", "IQ4_XS"]


def test_the_streamed_reference_equals_transformers(llama):
    passage = log_probs.Passage(tiny.ids(40), 30, position=7)
    streamed = streamed_float32(DenseCheckpoint(Checkpoint.find(llama), packs_layers=True))
    actual, expected = (
        log_probs.plain_log_probs(model, passage) for model in (streamed, tiny.plain(llama))
    )
    torch.testing.assert_close(actual, expected)


def test_the_importance_matrix_is_each_inputs_mean_square(llama):
    plain, rows, expected = tiny.plain(llama), tiny.ids(3, 20), {}
    for name, module in plain.named_modules():
        if name.endswith("proj"):
            module.register_forward_pre_hook(
                lambda _, x, key=f"{name}.weight": expected.update(
                    {key: x[0].square().mean((0, 1))}
                )
            )
    with torch.no_grad():
        plain(rows)
    source = DenseCheckpoint(Checkpoint.find(llama), packs_layers=True)
    actual = importance.mean_squares(source, rows, silent)
    assert actual.keys() == expected.keys()
    # Where a CPU has bfloat16, the model runs in it.
    assert max(tiny.error(actual[key], expected[key]) for key in expected) < 0.03


def test_the_importance_matrix_may_not_come_from_the_scored_text():
    words = [f"word{index}" for index in range(4000)]
    scored = [("mine", " ".join(words[:2000]))]
    importance.check_held_out([Sample(" ".join(words[1980:]))], scored)
    for text in ("\n".join(words[500:600]), " ".join(words)):
        with pytest.raises(AccelError, match="overlaps mine"):
            importance.check_held_out([Sample(text)], scored)


def test_a_kept_file_is_whole_and_of_this_model(llama, tmp_path):
    folder, made = shutil.copytree(llama, tmp_path / "model"), []

    def fetch(key, make=lambda: made.append(1) or {"x": torch.ones(2)}):
        with disk_cache.opened(tmp_path / "kept", Checkpoint.find(folder)) as cache:
            return cache.tensors("ones", key, make)

    with pytest.raises(ZeroDivisionError):
        fetch("a", lambda: 1 / 0)
    assert not list((tmp_path / "kept").iterdir())
    assert [fetch(key)["x"].tolist() for key in "aab"] == [[1, 1]] * 3
    assert len(made) == 2
    os.utime(folder / "model.safetensors", (0, 0))
    fetch("a")
    assert len(made) == 3
    for path in (tmp_path / "kept").iterdir():
        path.write_bytes(b"cut")
    with pytest.raises(AccelError, match="is damaged; delete it"):
        fetch("a")


def program(path, usage, body=""):
    """A stand-in for `llama-bench`, which notes its arguments."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        f"#!{sys.executable}\nimport json, sys\n"
        f"if '--help' in sys.argv: print({usage!r}); sys.exit()\n"
        f"json.dump(sys.argv[1:], open({f'{path}.json'!r}, 'w'))\n{body}"
    )
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(
    ("usage", "own"),
    [(MAINLINE, {"-n": "4", "-d": "9", "--repack": "0"}), (IK, {"-gp": "9,4", "-rtr": "0"})],
)
def test_llama_bench_is_asked_in_its_own_flags(tmp_path, usage, own):
    body = """print('[\\n=== Repacked 7 tensors\\n{"samples_ns": [ 250000000 ]}]')"""
    bench = LlamaBench(path := program(tmp_path / "llama-bench", usage, body))
    timed = bench.decoding(Path("m.gguf"), Setting("q8_0", True, False), range(9), 4, 1)
    assert timed.timer() == 0.25
    words = json.loads(Path(f"{path}.json").read_text())
    shared = {"-m": "m.gguf", "-p": "0", "-t": str(torch.get_num_threads()), "-ctk": "q8_0"}
    assert dict(zip(words[::2], words[1::2], strict=True)).items() >= (own | shared).items()


@pytest.mark.parametrize(
    ("usage", "body", "message"),
    [
        ("usage: ls", "", "is no llama-bench"),
        ("--n-prompt --n-gen", "", "too old"),
        (IK, "sys.exit('main: error: failed to load\\nbye')", "m.gguf: main: error: failed to"),
        (IK, "print('| pp512 | 70 |')", "did not print one time"),
        (IK, """print('"samples_ns": [ 0 ]')""", "did not print one time"),
    ],
)
def test_a_program_that_gives_no_time_is_named(tmp_path, usage, body, message):
    with pytest.raises(AccelError, match=message):
        bench = LlamaBench(program(tmp_path / "llama-bench", usage, body))
        bench.prefill(Path("m.gguf"), Setting(), range(9)).timer()


def test_builds_are_told_apart_by_their_folders(tmp_path):
    paths = [program(tmp_path / name / "bin" / "llama-bench", IK) for name in ("ik", "main")]
    names = [bench.name for bench in LlamaBench.each_of(paths + paths)]
    assert names == ["llama-bench ik", "llama-bench main"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("speed --llama-bench /nowhere/llama-bench", "does not exist"),
        ("speed --llama-cpp --batch 2", "at batch 1 only"),
        ("speed --imatrix-data text.txt", "add --llama-cpp"),
        ("speed --prompt-tokens 1024", "past the model's context"),
        ("quality --llama-cpp --passages 0", "needs --passages above 0"),
    ],
)
def test_bad_options_get_one_line(run, llama, arguments, message):
    command, *options = arguments.split()
    run("accel-bench", command, llama, *options).assert_one_line(message)
