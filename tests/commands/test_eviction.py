"""The commands with eviction."""

import json

from tests.commands.test_bench import results


def test_a_scorer_is_trained_inspected_used_and_plotted(run, llama, tmp_path):
    folder, plot = tmp_path / "b", tmp_path / "quality.svg"
    asked = ("--evict", "kvzap", "--keep", 0.2, "--recent", 16, "--train-tokens", 2048)
    made = run("accel", "compress", llama, "-o", folder, *asked)
    assert made.code == 0, made.err
    assert "evict kvzap, keep 0.2" in made.out
    assert json.loads(run("accel", "inspect", folder, "--json").out)["eviction"]["scorer_bytes"]
    answer = ("accel", "generate", folder, "Hello. " * 50, "--max-new-tokens", 5)
    assert "with kvzap 64" in run(*answer, "--kv-budget", 64).err
    run(*answer, "--kv-budget", 19).assert_one_line("below the 4 sinks and 16 recent")

    policies = ("--evict", "none", "--evict", "kvzap", "--evict", "window")
    sizes = ("--keep", 0.2, "--keep", 0.6, "--history", 700, "--scored", 40, "--passages", 1)
    needles = ("--needles", 6, "--varied-needles", "--needle-context", 400)
    found = results(run, "quality", folder, *policies, *sizes, *needles, "--plot", plot)
    whole, few, many, *_ = rows = found["divergence"]
    assert [row["policy"] for row in rows] == [None, "kvzap", "kvzap", "window", "window"]
    assert whole["kl"] < 1e-6 < many["kl"] < few["kl"]
    assert few["kv_bytes"] < many["kv_bytes"] < whole["kv_bytes"]
    assert all(label in plot.read_text() for label in ("no eviction", "kvzap", "needles found"))


def test_the_benchmark_refuses_what_it_cannot_do(run, llama, tmp_path):
    run("accel-bench", "speed", llama, "--keep", 0.5).assert_one_line("choose a policy")
    run("accel-bench", "quality", llama, "--evict", "kvpop").assert_one_line("trained scorer")
    run("accel-bench", "quality", llama, "--plot", tmp_path / "a.txt").assert_one_line(".svg")
