"""The contest between the copy and the live drafter, and the folder that winners go to."""

import filecmp
import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

import pytest
import torch

import accel
from accel.hf.answers import answer
from accel.hf.runtime import tables_of
from accel.io import drafter_files
from accel.io.checkpoint import Checkpoint
from accel.io.drafter_files import DrafterFiles
from accel.train.online import __main__ as process
from accel.train.online import client, folder, messages
from accel.train.online.job import Job
from accel.train.online.loop import Pace, fresh_shape
from drafters.dflash.shape import Tables
from drafters.online import learner
from drafters.online.learner import Learner, wins
from drafters.online.recording import Transcript
from drafters.online.replay import Replay
from tests import tiny
from tests.commands.running import in_process
from tests.drafting import networks
from tests.host.test_files import open_to_others
from tests.serving.servers import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(llama):
    return accel.load(llama, device="cpu")


def traffic(model, shape, spoil=lambda example: example):
    buffer = Replay(1 << 30)
    examples = answer(model, torch.randint(256, (160, 6)).tolist(), shape.layer_ids, 32)
    for index, example in enumerate(e for e in examples if e.anchors):
        is_held_out, failed = index % 8 == 0, torch.zeros(len(example.anchors), dtype=torch.bool)
        buffer.add(Transcript(example if is_held_out else spoil(example), failed, is_held_out))
    return buffer


def first_contest(own):
    results = [own.step() for _ in range(learner.EVALUATION_STEPS)]
    assert not any(results[:-1])
    return results[-1]


def test_from_nothing_a_copy_wins_and_it_waits_when_the_traffic_is_used_up(llama, model):
    shape = fresh_shape(Checkpoint.find(llama), "cpu")
    settings = (shape, Tables(*tables_of(model)), None)
    assert not Learner(*settings, Replay(1 << 30), 200, 0.01, 4).can_step
    own = Learner(*settings, traffic(model, shape), 200, 0.01, 4)
    evaluation = first_contest(own)
    assert evaluation.is_better
    assert evaluation.new > 1.1 > evaluation.live == 1
    assert len(evaluation.candidate.ids) == 200
    while own.can_step:
        own.step()
        assert own.steps < 400


def test_a_copy_that_has_learnt_nonsense_stays_out(model, trained):
    files = DrafterFiles.find(trained("llama"))
    network, tables = files.load(*tables_of(model))

    def spoil(example):
        wrong = torch.randint_like(example.tokens, 256)
        teacher = wrong[example.prompt_length :, None].expand_as(example.teacher_ids)
        return example._replace(tokens=wrong, teacher_ids=teacher.int())

    buffer = traffic(model, files.shape, spoil)
    evaluation = first_contest(Learner(files.shape, tables, network, buffer, 64, 0.01, 4))
    assert evaluation.new < evaluation.live
    assert not evaluation.is_better


def test_a_win_must_stand_above_the_noise():
    assert wins([100] * 4, [95, 96, 97, 95])
    assert not wins([100] * 4, [70, 110, 110, 93])
    assert not wins([1000] * 4, [999] * 4)


def test_threads_and_rests_make_up_the_share():
    assert [Pace(share, 16, True).threads for share in (0, 0.25)] == [1, 4]
    assert Pace(0.25, 2, True).rest(1, 1) == 1
    assert Pace(0.25, 16, True).rest(1, 4) == 0
    assert Pace(0.25, 16, False).rest(1, 0.1) == 3


def test_waiting_for_a_core_counts_as_rest():
    """A step of one CPU second, on one core."""
    assert [Pace(0.25, 1, True).rest(seconds, 1) for seconds in (1, 3, 30)] == [3, 1, 0]


def test_an_overdue_contest_comes_as_soon_as_answers_are_held_out(llama, model, monkeypatch):
    monkeypatch.setattr(learner, "EVALUATION_STEPS", 12)
    shape = fresh_shape(Checkpoint.find(llama), "cpu")
    buffer = traffic(model, shape)
    held_out, buffer._held_out = buffer._held_out, []
    own = Learner(shape, Tables(*tables_of(model)), None, buffer, 200, 0.01, 1)
    assert not any(own.step() for _ in range(12))
    buffer._held_out = held_out
    assert any(own.step() for _ in range(learner.MEAN_STEPS))


def test_the_log_says_what_the_trainer_waits_for(llama, model, tmp_path, caplog, monkeypatch):
    def logs(text):
        wait_until(lambda: text in caplog.text, 600)

    def offer(examples, is_held_out):
        for example in examples:
            failed = torch.zeros(len(example.anchors), dtype=torch.bool)
            own.offer(Transcript(example, failed, is_held_out))

    caplog.set_level("INFO")
    monkeypatch.setattr(client, "PROGRESS_SECONDS", 0.05)
    examples = traffic(model, fresh_shape(Checkpoint.find(llama), "cpu")).training
    job = Job(str(tmp_path), 1, 1 << 30, "cpu", "cpu", str(llama), str(llama), None)
    own = client.TrainerClient(job, messages.pack_tables(*tables_of(model)), None, 20)
    try:
        logs("the trainer is starting; it has been silent for")
        offer(examples[:3], False)
        logs("is at step 0, has 3 answers and 0 held out, and waits for 16 answers to train on")
        assert os.getpriority(os.PRIO_PROCESS, own.process.pid) == os.nice(0)
        offer(examples[3:16], False)
        logs(" cores; a comparison needs 4 held-out answers")
        offer(examples[16:20], True)
        logs("has used up its traffic, and waits for more; the next comparison is at step 64")
        monkeypatch.setattr(client, "PROGRESS_SECONDS", 3600)
        own._log_progress()
        caplog.clear()
        for _ in range(2):
            own._next_log = 0
            own._log_progress()
        assert len(caplog.records) <= 1
        own.process.send_signal(signal.SIGSTOP)
        offer(examples, False)
        own._next_log = 0
        own._log_progress()
        logs("answers were dropped")
    finally:
        own.process.kill()


OWN_TABLES = {
    "embed_tokens.weight": torch.randn(tiny.VOCABULARY, networks.HIDDEN),
    "lm_head.weight": torch.randn(200, networks.HIDDEN),
    "d2t": torch.full((200,), 3),
}


@pytest.mark.parametrize("kind", ["own tables", "table head", "dspine", "flashmap", "xpress"])
def test_any_drafter_trains_on_and_is_saved_in_its_own_format(llama, model, tmp_path, kind):
    config = (networks.CONFIGS | networks.METHOD_CONFIGS).get(kind, networks.SPECULATORS)
    extras = OWN_TABLES if kind == "own tables" else {}
    start = DrafterFiles.find(networks.saved(tmp_path / "start", config, **extras))
    network, tables = start.load(*tables_of(model))
    own = Learner(start.shape, tables, network, traffic(model, start.shape), 0, 0.01, 2)
    candidate, target = first_contest(own).candidate, Checkpoint.find(llama)
    with folder.lock(place := tmp_path / "learnt"):
        folder.replace(place, lambda new: drafter_files.write(new, *candidate, target, {}, start))

    assert json.loads((place / "config.json").read_text()) == config
    stored, stored_tables = folder.find(place).load(*tables_of(model))
    assert stored_tables.head.dense().equal(tables.head.dense())
    assert stored.fc.weight.float().equal(candidate.network.fc.weight)
    assert not stored.fc.weight.float().allclose(network.fc.weight, atol=1e-2)


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("renames", [0, 1, 2])
def test_a_save_that_breaks_off_leaves_a_drafter_or_none(
    llama, trained, tmp_path, monkeypatch, is_first, renames
):
    def write(source):
        return lambda new: shutil.copytree(source, new, dirs_exist_ok=True)

    def failing(*paths, left=iter(range(renames)), rename=os.replace):  # noqa: B008
        if next(left, None) is None:
            raise OSError("the machine went down")
        rename(*paths)

    old, new = trained("llama"), trained("llama", seed=1, steps=2)
    folder.lock(tmp_path).release()
    if not is_first:
        folder.replace(tmp_path, write(old))
    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises(OSError, match="went down"):
        folder.replace(tmp_path, write(new))
    assert (folder.find(tmp_path) is None) == is_first
    if not is_first:
        accel.load(llama, draft=tmp_path, device="cpu")
    monkeypatch.undo()
    assert filecmp.cmp(folder.find(tmp_path).folder / "config.json", new / "config.json", False)


def test_the_folder_is_private_and_is_never_somebody_elses(tmp_path):
    with folder.lock(tmp_path / "new"), pytest.raises(accel.AccelError, match="another server"):
        folder.lock(tmp_path / "new")
    assert (tmp_path / "new").stat().st_mode & 0o077 == 0
    assert folder.find(tmp_path / "new") is None
    (tmp_path / "model.safetensors").write_text("somebody's")
    with pytest.raises(accel.AccelError, match="neither empty nor a drafter"):
        folder.find(tmp_path)
    with pytest.raises(accel.AccelError, match="is a file"):
        folder.find(tmp_path / "model.safetensors")


def test_the_drafter_that_it_started_from_is_kept_and_the_folder_is_closed(
    llama, trained, tmp_path
):
    first, *winners = (
        trained("llama"),
        trained("llama", seed=1, steps=2),
        trained("llama", markov=False),
    )
    place = shutil.copytree(first, tmp_path / "learnt")
    place.chmod(0o755)
    for winner in winners:
        with folder.lock(place):
            folder.replace(place, partial(shutil.copytree, winner, dirs_exist_ok=True))
    assert [path.name for path in place.iterdir() if path.is_dir()] == ["original"]
    for kept, source in ((place / "original", first), (place, winner)):
        assert all(filecmp.cmp(path, kept / path.name, False) for path in source.iterdir())
    assert open_to_others(place) == []


def test_the_trainers_memory_stays_flat(tmp_path):
    """Without a limit on oneDNN's caches, it grows by about 500 MB in these steps."""
    command = (
        sys.executable,
        "-m",
        "tests.learning.memory",
        tiny.save(tiny.model(), tmp_path),
        "45",
    )
    done = subprocess.run(command, capture_output=True, check=True, cwd=Path(__file__).parents[2])
    sizes = list(map(int, done.stdout.split()))
    assert max(sizes) - max(sizes[:8]) < 120


def test_both_trainers_limit_those_caches_before_they_start(llama, tmp_path, capsys):
    seen = []

    def start(*arguments, **keywords):
        seen.append(os.environ.pop("ONEDNN_PRIMITIVE_CACHE_CAPACITY", None))
        raise EOFError

    with (
        mock.patch.dict(os.environ),
        mock.patch.multiple(process, signal=mock.DEFAULT, Path=mock.DEFAULT),
        mock.patch("accel.train.online.loop.Training", start),
        mock.patch.multiple(process, Job=mock.DEFAULT, Connection=mock.DEFAULT),
        mock.patch("accel.train.offline.run.train_drafter", start),
    ):
        os.environ.pop("ONEDNN_PRIMITIVE_CACHE_CAPACITY", None)
        process.main("{}", "0", "0")
        in_process(capsys, "accel", "train-drafter", llama, "-o", tmp_path / "d")
    assert seen == ["128", "128"]


def test_only_safetensors_are_taken(trained, tmp_path):
    shutil.copy(Path(trained("llama"), "config.json"), tmp_path)
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(accel.AccelError, match="reads no pickles"):
        folder.find(tmp_path)


def test_the_trainer_ends_with_its_server(llama, model, tmp_path):
    job = Job(str(tmp_path), 0.5, 1 << 30, "cpu", "cpu", str(llama), str(llama), None)
    (their_in, our_out), (our_in, their_out) = os.pipe(), os.pipe()
    arguments = (json.dumps(vars(job)), str(their_in), str(their_out))
    command = (sys.executable, "-m", "accel.train.online", *arguments)
    with subprocess.Popen(command, pass_fds=(their_in, their_out)) as trainer:
        os.close(their_in)
        os.close(their_out)
        with Connection(our_out) as traffic, Connection(our_in) as reports:
            traffic.send_bytes(messages.pack_tables(*tables_of(model)))
            assert messages.Report.unpacked(reports.recv_bytes())[:3] == (0, 0, 0)
        assert trainer.wait(60) == 0
