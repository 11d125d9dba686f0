"""The commands with the key scan."""

from tests.commands.test_bench import results

SCAN = ("--scan", "fathom", "--scan-keys", 128, "--scan-from", 200)


def test_a_basis_is_stored_inspected_and_used(run, llama, tmp_path):
    made = run("accel", "compress", llama, "-o", tmp_path / "b", *SCAN)
    assert "scan fathom, scan_bits 64" in made.out, made.err
    asked = ("accel", "generate", tmp_path / "b", "Hello. " * 90, "--max-new-tokens", 30)
    assert "exact cache of 1.4 MB" in run(*asked).err
    assert "exact cache of 1.4 MB" not in run(*asked, "--scan", "none").err
    run(*asked, "--scan-bits", 500).assert_one_line("more than the 136 bits")
    sizes = ("--history", 500, "--scored", 20, "--passages", 1, "--needles", 0)
    rows = results(run, "quality", llama, "--scan", "none", *SCAN, *sizes)["divergence"]
    assert rows[0]["kl"] < 1e-6 < rows[1]["kl"]


def test_errors_on_a_models_keys(run, llama, tmp_path):
    sizes = ("--context", 900, "--scan-keys", 128, "--scan-bits", 17, "--scan-bits", 68)
    found = results(run, "scan", llama, *sizes, "--needles", 4, "--plot", tmp_path / "p.svg")
    errors = {(row["scan"], row["bits_read"]): row["error"] for row in found["scan_errors"]}
    assert errors["SparQ", 17] > errors["SparQ", 68] > errors["exact top-k", None] > 0
    assert errors["full 4-bit", 136] < errors["Loki", 68]
    assert len(found["needles"]) == 4
    assert "Double Sparsity" in (tmp_path / "p.svg").read_text()


def test_synthetic_keys_are_timed(run, monkeypatch):
    monkeypatch.setattr("bench.kernels.operators.COLD_BYTES", 1)
    found = results(run, "scan", "--context", 2000, "--rounds", 1)
    assert [row["bits_read"] for row in found["scan_speed"]][2:] == [136, 544]
    assert len(found["scan_steps"]) == 4
    run("accel-bench", "scan", "--context", 1 << 28).assert_one_line("does not fit")
