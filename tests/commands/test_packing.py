"""The commands on packed checkpoints."""

import json
import shutil

import pytest

from tests.commands.test_bench import results


@pytest.fixture
def bundle(run, llama, tmp_path):
    made = run(
        "accel", "compress", llama, "-o", tmp_path / "b", "--head", "int4", "--weights", "rrq"
    )
    assert made.code == 0, made.err
    assert "of bfloat16" in made.out
    assert "cache" not in made.out.partition("Packed")[2]
    return tmp_path / "b"


def test_it_is_inspected_and_read_at_each_width(run, bundle):
    described = json.loads(run("accel", "inspect", bundle, "--json").out)
    assert [row["weight_bits"] for row in described["packed"]["widths"]] == [2, 4, 6, 8]
    asked = ("accel", "generate", bundle, "Hi", "--max-new-tokens", 20)
    coarse, fine = (run(*asked, "--weight-bits", bits) for bits in (2, 8))
    assert (coarse.code, fine.code) == (0, 0)
    assert coarse.out != fine.out
    run(*asked, "--weight-bits", 5).assert_one_line("weight_bits must be")


def test_quality_sets_each_width_beside_plain_rounding(run, bundle):
    ways = ("--weight-bits", 4, "--weight-bits", 8, "--plain-rounding", "--shortlist", 0)
    sizes = ("--history", 8, "--scored", 64, "--passages", 1, "--needles", 0)
    rows = results(run, "quality", bundle, *ways, *sizes)["divergence"]
    names = [row["setting"].removeprefix("accel exact ") for row in rows]
    assert names == ["rrq4 int4", "rounded4 int4", "rrq8 int4", "rounded8 int4"]
    rrq4, rounded4, rrq8, _ = rows
    assert rrq8["kl"] < rrq4["kl"] != rounded4["kl"] == pytest.approx(rrq4["kl"], rel=0.5)
    assert rounded4["weight_bytes"] == rrq4["weight_bytes"] < rrq8["weight_bytes"]
    assert 1 != rrq8["perplexity_ratio_code"] == pytest.approx(1, abs=0.1)


def test_speed_compares_with_the_dense_model_and_drafts_from_planes(run, llama, bundle):
    sizes = ("--context", 8, "--new-tokens", 2, "--answer-tokens", 12, "--rounds", 1)
    drafts = ("--draft", "rrq6", "--task", "prose", "--whole-drafts", "--no-transformers")
    found = results(run, "speed", llama, bundle, *sizes, *drafts)
    assert found["decoding"][-1]["over_16_bit_accel"]["median"] > 0
    (alone,) = [row for row in found["speculation"] if row["engine"].endswith(", drafter")]
    assert alone["output"].startswith("identical")
    assert alone["tokens_per_pass"] > 1


def test_a_benchmark_needs_the_dense_model(run, llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "source")
    run("accel", "compress", source, "-o", tmp_path / "b", "--weights", "rrq")
    shutil.rmtree(source)
    run("accel-bench", "quality", tmp_path / "b").assert_one_line("add it as a source")
    run("accel-bench", "quality", llama, "--weight-bits", 4).assert_one_line(
        "needs a source with RRQ"
    )


def test_packed_kernels_are_timed(run, monkeypatch):
    for name in (
        "packed_linears.VOCABULARY",
        "packed_linears.INNER",
        "operators.INNER",
        "packed_linears.COLD_BYTES",
        "operators.COLD_BYTES",
    ):
        monkeypatch.setattr(f"bench.kernels.{name}", 128)
    rows = results(run, "kernels", "--context", 0, "--rows", 1, "--packed", "--rounds", 1)[
        "packed_linear"
    ]
    held = {row["kernel"]: row["weight_bytes"] for row in rows}
    assert list(held)[:3] == ["bfloat16", "archead", "archead, shortlist"]
    assert held["int4"] == held["int4, 16-bit activations"] == held["bfloat16"] * 4.25 / 16
    assert held["rrq4"] == held["bfloat16"] * 4.5 / 16
