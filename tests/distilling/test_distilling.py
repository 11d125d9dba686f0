"""`accel.compress` with `distill_minutes`, on tiny random models and a clock that counts work."""

import errno
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import accel
from accel import AccelError, AccelWarning
from accel.compression.parts import describe, report
from accel.compression.weights.calibration import Calibration
from accel.compression.weights.distillation import memory, targets, trainer
from accel.compression.weights.distillation.student import Student
from accel.data import corpus
from accel.data.samples import read_data
from accel.io import staging
from accel.io.bundle import Bundle
from tests import manual, tiny
from tests.distilling.conftest import MODULES, record_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.* ruins this model")]
CALIBRATED = {"calibration_tokens": 512}


class KilledError(BaseException):
    pass


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def changed(first, second):
    first, second = tensors_of(first), tensors_of(second)
    assert first.keys() == second.keys()
    return {name for name, x in first.items() if not torch.equal(x, second[name])}


def kl_of(folder, source, **options):
    """To stock transformers, on random tokens."""
    ids = torch.randint(tiny.PAD, (24, 64), generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        loaded = accel.load(folder, kv="exact", dtype="float32", device="cpu", **options)
        return tiny.kl(loaded(ids).logits, tiny.plain(source)(ids).logits)


def data_file(folder, lines):
    rng, letters = random.Random(0), [chr(code) for code in range(32, 127)]
    rows = (json.dumps({"text": "".join(rng.choices(letters, k=64))}) for _ in range(lines))
    (path := folder / "data.jsonl").write_text("\n".join(rows))
    return path


@pytest.fixture
def undistilled(small, tmp_path):
    def make(name="llama", **options):
        usual = {"weights": "int3", "calibration_tokens": 0, "device": "cpu"}
        return accel.compress(small(name), tmp_path / "undistilled", **usual | options)

    return make


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("qwen3_moe", {"weights": "nvfp4"}),
        ("gpt2", {"weights": "rrq", "max_weight_bits": 4}),
        ("wide llama", {"weights": None, "low_rank": 0.7, **CALIBRATED}),
    ],
    ids=str,
)
def test_the_loaded_model_gets_better(distil, undistilled, small, tmp_path, name, options):
    # Half a minute has only 15 steps, whose gain on other text is within the noise.
    record, before = distil(name, distill_minutes=1, **options), undistilled(name, **options)
    assert record["trained"] == "weights"
    assert kl_of(tmp_path / "out", small(name)) < 0.97 * kl_of(before, small(name))
    if "moe" in name:
        assert any(".experts." in key for key in changed(before, tmp_path / "out"))


def test_it_keeps_to_its_minutes_shows_progress_and_is_recorded(distil, clock, tmp_path):
    record = distil()
    assert 26 < clock.now <= 30.5
    assert record["minutes"] == pytest.approx(clock.now / 60, abs=0.01)
    assert 0 < record["steps"] <= clock.steps
    assert {"Distilling: text and targets", "Distilling the weights"} <= {*clock.labels}
    shown = [own[1:] for own in clock.reports if own[0] == "Distilling the weights"]
    assert shown == sorted(shown) and shown[0][0] < shown[-1][0] == shown[-1][1]

    described = describe(Bundle.open(tmp_path / "out"))
    assert described["packed"]["widths"][0]["kl"] == record["probe_kl"]["all"]["after"]
    line = dict(row for row in report(described) if isinstance(row[0], str))["Distillation"]
    assert line.startswith("weights trained in")
    assert f"to {record['held_out_kl']['all']['after']:.4g}" in line
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_trains_whatever_mode_the_caller_is_in(distil, mode):
    with mode():
        assert distil()["trained"] == "weights"


def test_short_memory_trains_the_scales_alone(distil, undistilled, monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 1e6)
    with pytest.raises(AccelError, match=r"weights needs about .*distill_mode='scales' needs less"):
        distil(distill_mode="weights")
    with pytest.warns(AccelWarning, match="so only the scales are trained"):
        assert distil()["trained"] == "scales"
    names = changed(undistilled(), tmp_path / "out")
    assert any(name.endswith("proj.weight_scales") for name in names)
    assert not any(name.endswith("proj.weight") for name in names)


def test_too_little_memory_is_refused_before_any_work(distil, clock, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 1e4)
    with pytest.raises(AccelError, match="distilling the scales needs about"):
        distil(**CALIBRATED)
    assert not clock.reports


def ruinous_rates(monkeypatch):
    monkeypatch.setattr(trainer, "RATES", dict.fromkeys(trainer.RATES, 30.0))


def ruinous_storage(monkeypatch):
    """What is stored is not what was scored in training."""
    stored = Student.stored
    monkeypatch.setattr(Student, "stored", lambda own: ((k, x.flip(0)) for k, x in stored(own)))


@pytest.mark.parametrize(
    ("spoil", "minutes", "cause"),
    [
        (ruinous_rates, 0.3, "found nothing better on held-out text"),
        (ruinous_storage, 0.3, "made the probe's KL worse"),
        (lambda monkeypatch: None, 0.001, "left no time to train"),
    ],
)
def test_a_worse_model_is_never_returned(
    distil, undistilled, monkeypatch, tmp_path, spoil, minutes, cause
):
    spoil(monkeypatch)
    with pytest.warns(AccelWarning, match=f"{cause}, so it changed no weights"):
        record = distil(distill_minutes=minutes)
    assert (record["trained"], record["steps"]) == ("nothing", 0)
    before, after = undistilled(), tmp_path / "out"
    assert not changed(before, after)
    assert (before / "config.json").read_text() == (after / "config.json").read_text()
    assert "Distillation" in [row[0] for row in report(describe(Bundle.open(after)))]


@pytest.mark.filterwarnings("ignore:.* so it changed no weights")
def test_no_width_of_a_nested_format_is_traded_for_another(distil, monkeypatch):
    scores = iter([[0.1, 0.01]])

    def scripted(*given):
        trainer.held_out_kl(*given)
        return next(scores, [0.01, 0.011])

    monkeypatch.setattr(f"{MODULES}.run.held_out_kl", scripted)
    record = distil(weights="rrq", max_weight_bits=6, distill_minutes=0.3)
    assert record["trained"] == "nothing"
    assert record["held_out_kl"].keys() == {"4", "6"}


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize("stop", [KilledError(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_stopped_run_goes_on_where_it_was(distil, clock, monkeypatch, tmp_path, stop, bfloat16):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: bfloat16)
    monkeypatch.setattr(f"{MODULES}.run.SAVE_SECONDS", 2)
    write_file = staging.write_file

    def failing(*arguments, **keywords):
        if clock.steps >= 32:
            raise stop
        write_file(*arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(staging, "write_file", failing)
        with pytest.raises(AccelError if isinstance(stop, OSError) else KilledError):
            # After a calibration, the first 30 steps gain little more than the noise.
            distil(**CALIBRATED, distill_minutes=2)
    assert not (tmp_path / "out").exists()

    clock.now, clock.steps = 0.0, 0
    for owner, name in ((Calibration, "_pack"), (targets, "predict")):
        monkeypatch.setattr(owner, name, lambda *_: pytest.fail("finished work was done again"))
    # Another budget, which the calibration does not depend on.
    record = distil(**CALIBRATED, distill_minutes=2.02)
    assert clock.now < 0.6 * 120
    assert record["steps"] > clock.steps > 0
    kl = record["held_out_kl"]["all"]
    assert kl["after"] < 0.9 * kl["before"]


def test_a_stopped_runs_better_result_in_another_mode_is_announced(distil, monkeypatch):
    def killed(*given):
        raise KilledError

    with monkeypatch.context() as patch:
        patch.setattr(f"{MODULES}.packing.DistilledPacking.write", killed)
        with pytest.raises(KilledError):
            distil(distill_mode="scales")
    ruinous_rates(monkeypatch)
    with pytest.warns(AccelWarning, match="a stopped run has trained the scales"):
        assert distil(distill_mode="weights", distill_minutes=0.7)["trained"] == "scales"


@pytest.mark.filterwarnings("ignore:.* so it changed no weights")
def test_the_users_data_is_held_out_of_both_calibration_and_training(distil, monkeypatch, tmp_path):
    draws, draw = [], corpus.training_sequences

    def recorded(*arguments, **keywords):
        draws.append(draw(*arguments, **keywords))
        return draws[-1]

    monkeypatch.setattr(corpus, "training_sequences", recorded)
    record = distil(data=data_file(tmp_path, 1500), **CALIBRATED, distill_minutes=0.3)
    sequences = [tuple(ids) for own in draws for ids in own]
    assert len(draws) >= 3
    assert len(set(sequences)) == len(sequences)
    assert record["source"] == "given text"


def test_data_that_is_used_up_is_followed_by_the_models_own_text(small, tmp_path):
    samples, tokenizer = read_data(data_file(tmp_path, 4), None), tiny.tokenizer()
    given = (lambda: tiny.plain(small("llama")), tokenizer, samples, 64, 200, lambda *_: None)
    with pytest.warns(AccelWarning, match="the data is used up"):
        first, second = (corpus.training_sequences(*given, skipped=x) for x in (2000, 4000))
    assert first and not {*map(tuple, first)} & {*map(tuple, second)}


def test_it_trains_on_a_pretended_gpu(distil, card, monkeypatch, tmp_path):
    devices, step = set(), trainer.Trainer.step

    def recorded(own, *given):
        devices.update(x.device.type for x in own._optimizer.param_groups[0]["params"])
        step(own, *given)

    monkeypatch.setattr(trainer.Trainer, "step", recorded)
    assert (
        distil(device="cuda", data=data_file(tmp_path, 1500), distill_minutes=0.2)["trained"]
        == "weights"
    )
    assert devices == {"cuda"}


def test_two_processes_distil_one_model(small, undistilled, tmp_path):
    """By the documented command."""
    documented = next(x for x in manual.blocks("docs/distillation.md", "sh") if "torchrun" in x)
    own = f"{small('llama')} -o {tmp_path}/two --device cpu --calibration-tokens 0"
    script = documented.replace("MODEL -o my-model", own).replace("node 4", "node 2")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    script = script.replace("-m accel", "-m tests.distilling.ticking")
    command = ["sh", "-c", script.replace("minutes 30", "minutes 1")]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("Distillation") == 1
    record = record_of(tmp_path / "two")
    assert (record["processes"], record["trained"]) == (2, "weights")
    assert kl_of(tmp_path / "two", small("llama")) < 0.97 * kl_of(undistilled(), small("llama"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"distill_minutes": 1}, "choose weights or low_rank"),
        ({"distill_minutes": 1, "head": "archead"}, "choose weights or low_rank"),
        ({"distill_mode": "scales", "weights": "int4"}, "choose distill_minutes"),
        ({"distill_minutes": 1, "distill_mode": "all", "weights": "int4"}, "unknown distill_mode"),
        *(
            ({"distill_minutes": minutes, "weights": "int4"}, "distill_minutes must be")
            for minutes in (0, -1, float("nan"), float("inf"), "ten")
        ),
    ],
    ids=str,
)
def test_bad_options_are_refused(small, tmp_path, options, message):
    with pytest.raises(AccelError, match=message):
        accel.compress(small("llama"), tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())
