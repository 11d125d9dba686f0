"""The check's `server` part: its pack, its order of work, its verdicts, and its rehearsals."""

import json
import os
import subprocess
import sys
import time
import weakref
import zipfile

import pytest
import torch
import torch.nn.functional as F

from accel.errors import AccelError
from bench.gpu.server import installs, measuring, packing
from bench.gpu.server.cases import CASES, INT4, WRONG, kept_rows
from bench.gpu.stage import OutOfTimeError, Stage
from tests.backends import HAS_GPU, needs_triton
from tests.gpu.test_check import OnCard, check, outcomes
from tests.serving import card, servers


def write_wheel(folder, name, files):
    info = f"{name}-1.dist-info"
    about = {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as wheel:
        for path, text in (files | about).items():
            wheel.writestr(path, text)


@pytest.fixture
def index(tmp_path, monkeypatch):
    """A folder that pip takes for its only index, with a tiny SGLang and one other wheel."""
    (folder := tmp_path / "index").mkdir()
    kept = {"sglang/__init__.py": "import other"}
    left_out = ("sglang/test/a.py", "sglang/multimodal_gen/b.py", "sglang/srt/core.so")
    write_wheel(folder, "sglang", kept | dict.fromkeys(left_out, ""))
    write_wheel(folder, "other", {"other.py": "print('imported')"})
    (wheels := tmp_path / "wheels.txt").write_text("sglang==1\nother==1\n")
    monkeypatch.setattr(packing, "WHEELS", wheels)
    places = {"PIP_FIND_LINKS": folder, "ACCEL_PACK": tmp_path / "pack", "XDG_CACHE_HOME": tmp_path}
    for name, value in (places | {"PIP_NO_INDEX": 1}).items():
        monkeypatch.setenv(name, str(value))
    return folder


def test_a_pack_is_all_that_an_import_needs(index):
    folder = packing.pack("3.12")
    for wheel in index.iterdir():
        wheel.unlink()
    assert packing.pack("3.12") == folder
    site = packing.unpacked(folder)
    assert [path.name for path in (site / "sglang").rglob("*")] == ["__init__.py"]
    done = subprocess.run([sys.executable, "-Sc", "import sglang"], cwd=site, capture_output=True)
    assert done.stdout == b"imported\n"

    (archive := folder / "sglang.tar.xz").write_bytes(archive.read_bytes()[:100])
    with pytest.raises(packing.PackError, match="is damaged"):
        packing.unpacked(folder)
    packing.WHEELS.write_text("sglang==2\n")
    with pytest.raises(packing.PackError, match=r"pip could not fetch.*sglang==2"):
        packing.pack("3.12")


def test_a_pack_that_is_too_large_is_not_kept(index, monkeypatch):
    monkeypatch.setattr(packing, "MAX_BYTES", 100)
    with pytest.raises(packing.PackError, match="may have 100"):
        packing.pack("3.12")
    assert not list(packing.folder_for("3.12").parent.iterdir())


def test_the_pack_has_the_versions_that_the_tests_run():
    pins = packing.WHEELS.read_text().splitlines()
    names = {pin.partition("==")[0] for pin in pins if "==" in pin}
    lists = (packing.ROOT / "scripts/requirements").glob("sglang-cpu*.txt")
    tested = [pin for path in lists for pin in path.read_text().splitlines()]
    shared = {pin for pin in tested if pin.partition("==")[0] in names}
    assert "sglang" in str(shared) and shared <= set(pins)


def rows_of(name, speed, decoding=None, ok=True):
    speeds = {"tokens_per_second": speed, "decode_tokens_per_second": decoding}
    about = {"attention": name.rpartition("-")[2], "kernels": "its own", "ok": ok}
    small = {"case": name, "tokens_per_second": {"median": 1}}
    large = {"case": name} | {key: x and {"median": x} for key, x in speeds.items()}
    return [small, large, {"case": name} | about]


def test_the_targets_take_the_largest_load_and_the_faster_baseline():
    rows = rows_of(INT4, 900, 3000) + rows_of("stock-bf16", 450)
    (row,) = measuring.judged(Stage(False), rows)
    assert (row["measured"]["median"], row["verdict"]) == (2, "met")
    rows += rows_of("stock-bf16-flashinfer", 600) + rows_of(WRONG, 880, 2700)
    serving, drafts = measuring.judged(Stage(False), rows)
    assert (serving["verdict"], serving["baseline"]) == ("missed", "flashinfer attention, its own")
    assert (drafts["measured"]["median"], drafts["verdict"]) == (0.9, "missed")
    assert not measuring.judged(Stage(False), rows_of(INT4, 900, ok=False) + rows[3:])


def test_runs_go_on_case_by_case_until_all_have_passed(monkeypatch):
    now, begun = 0, []

    def measure(stage, install, name, *unused):
        nonlocal now
        begun.append(name)
        if (now := min(now + 140, stage.deadline)) == stage.deadline:
            raise AccelError("no answer")
        if begun == [INT4, "stock-bf16"]:
            raise AccelError("it crashed")
        return rows_of(name, 100)

    def run(earlier, seconds):
        rows = kept_rows(earlier, ())
        try:
            for row in measuring.compare(Stage(True, now + seconds, list(rows)), ()):
                rows.append(row)
        except OutOfTimeError:
            return rows, False
        return rows, True

    monkeypatch.setattr(time, "monotonic", lambda: now)
    monkeypatch.setattr(measuring, "_measure", measure)
    monkeypatch.setattr(installs, "without_kernels", lambda: installs.Install("", False))
    rows, is_whole = run([], 500)
    assert (begun, is_whole) == ([INT4, "stock-bf16", WRONG], False)
    assert {"case": "stock-bf16", "error": "it crashed", "ok": False} in rows
    rows, is_whole = run(rows, 2000)
    assert is_whole and begun.count(INT4) == 1 and sum("target" in row for row in rows) >= 2
    passed = sorted(row["case"] for row in rows if row.get("ok"))
    assert passed == sorted(name for name, case in CASES.items() if not case.needs_kernels)
    assert run([], 100) == ([{"case": INT4, "error": "out of time", "ok": False}], False)


@needs_triton
@pytest.mark.filterwarnings("ignore:overflow")
def test_the_stand_in_kernels_equal_torchs():
    from bench.gpu.server import kernels

    with torch.device("cuda" if HAS_GPU else "cpu"):
        joint, weight, residual = torch.randn(70, 6, 24), torch.randn(24), torch.randn(70, 24)
        table, positions = torch.randn(99, 16), torch.randint(99, (70,))
    x = joint[:, 5]
    expected = F.rms_norm(x + residual, [24], 1 + weight, 1e-3), x + residual
    kernels.fused_add_rmsnorm(x, residual, weight, 1e-3, offset=1)
    torch.testing.assert_close((x, residual), expected)
    torch.testing.assert_close(kernels.rmsnorm(x, weight, 1e-3), F.rms_norm(x, [24], weight, 1e-3))

    q, k = joint[:, :3], joint[:, 3:5]
    expected = F.rms_norm(q, [24], weight, 1e-3), F.rms_norm(k, [24], -weight, 1e-3)
    kernels.qknorm(q, k, weight, -weight, 1e-3)
    torch.testing.assert_close((q, k), expected)

    turn = torch.complex(*table[positions, None].chunk(2, -1))
    for in_halves, pair in (
        (True, (slice(8), slice(8, 16))),
        (False, (slice(0, 16, 2), slice(1, 16, 2))),
    ):
        expected = joint.clone()
        turned = torch.complex(*(joint[:, :5, part] for part in pair)) * turn
        expected[:, :5, pair[0]], expected[:, :5, pair[1]] = turned.real, turned.imag
        kernels.run_rope(in_halves, q, k, table, positions)
        torch.testing.assert_close(joint, expected)

    gate, up = joint.flatten(1).chunk(2, 1)
    gated = {
        "silu": F.silu(gate),
        "gelu": F.gelu(gate),
        "gelu_tanh": F.gelu(gate, approximate="tanh"),
    }
    for kind, expected in gated.items():
        kernels.run_activation(joint.flatten(1), out := torch.empty_like(up), kind)
        torch.testing.assert_close(out, expected * up, atol=1e-4, rtol=1e-4)


@needs_triton
def test_a_weak_tensor_shares_memory_without_holding_it():
    from bench.gpu.server import kernels

    x = torch.zeros(4, 6, device="cuda" if HAS_GPU else "cpu")
    weak, memory = kernels.weak_ref_tensor(x[1:, 2:4]), weakref.ref(x.untyped_storage())
    weak += 1
    assert x.sum() == x[1:, 2:4].sum() == 6
    del x
    assert memory() is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--part server --case int5", "unknown case 'int5'"), ("--case int4", "with --part server")],
)
@pytest.mark.slow
@needs_triton
def test_a_wrong_case_is_refused(tmp_path, arguments, message):
    done, results = check(tmp_path, "--rehearse", *arguments.split())
    assert done.returncode and message in done.stderr and results is None


@pytest.mark.exhaustive
@needs_triton
@servers.needs_sglang
def test_a_rehearsal_keeps_earlier_cases_and_reaches_both_targets(tmp_path):
    for cases in ([INT4], ["stock-bf16", WRONG]):
        named = (f"--case={name}" for name in cases)
        done, results = check(tmp_path, "--rehearse", "--part=server", "--seconds=1800", *named)
        assert outcomes(results) == {"server": "passed"}, done.stderr
    assert [row["verdict"] for row in results["targets"][-2:]] == ["not judged: a rehearsal"] * 2


@pytest.mark.exhaustive
@servers.needs_sglang
@pytest.mark.parametrize("name", ["stock-bf16", "int4-lookup"])
def test_a_case_runs_in_graphs_on_the_pretended_gpu(tmp_path, monkeypatch, name):
    monkeypatch.setattr(os, "environ", card.environment(tmp_path))
    *_, about = measuring.compare(OnCard(is_rehearsal=True), [name])
    assert about["ok"] and about["steps_in_graphs"] == 1, json.dumps(about)
    assert about["attention"] == ("triton" if CASES[name].is_stock else "accel")
    assert about["prefills_in_graphs"] and ("drafts_accepted" in about) != CASES[name].is_stock
