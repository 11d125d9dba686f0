"""`accel train-drafter`, as a user runs it."""

import contextlib
import json
import os
import subprocess
import sys
import weakref
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist
from safetensors.torch import load_file
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from accel.train.offline.store import Store
from accel.utils import loopback
from drafters.train.trainer import Trainer
from tests import manual
from tests.host.test_files import open_to_others
from tests.serving.servers import wait_until

pytestmark = pytest.mark.slow

SMALL = ["--answer-tokens", "24", "--batch", "2", "--tokens", "2000", "--device", "cpu"]


@pytest.fixture
def train(run):
    return lambda model, to, *more: run("accel", "train-drafter", model, "-o", to, *SMALL, *more)


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def origin(folder):
    return json.loads((folder / "config.json").read_text())["accel"]


def test_it_reports_progress_and_ends_with_the_real_speed_up(train, llama, tmp_path):
    done = train(llama, tmp_path / "d", "--minutes", "0.05")
    assert done.code == 0, done.err
    assert done.err.count("tokens per pass on held-out prompts") >= 2
    assert "drafter and ngram" in done.out
    assert done.out.count("identical") == 4
    assert origin(tmp_path / "d")["steps"] > 0
    assert [path.name for path in tmp_path.iterdir()] == ["d"]


def test_a_killed_run_resumes_to_the_result_of_its_seed(train, llama, tmp_path):
    arguments = ["--steps", "150", "--seed", "3"]
    command = [sys.executable, "-m", "accel", "train-drafter", llama, "-o", tmp_path / "killed"]
    with (log := tmp_path / "log").open("w") as file:
        process = subprocess.Popen([*command, *SMALL, *arguments], stderr=file)
    try:
        wait_until(lambda: "Step 30" in log.read_text() or process.poll() is not None, 300)
    finally:
        process.kill()
        process.wait()
    assert not (tmp_path / "killed").exists(), log.read_text()

    other = train(llama, tmp_path / "killed", "--steps", "150", "--seed", "4")
    assert other.code == 1
    assert "another seed" in other.err
    assert "Going on from step" in train(llama, tmp_path / "killed", *arguments).err
    train(llama, tmp_path / "whole", *arguments)
    assert weights(tmp_path / "killed") == weights(tmp_path / "whole")


def test_two_processes_share_the_answers_and_the_steps(llama, tmp_path):
    """The documented command, which must listen on loopback alone."""
    documented = next(own for own in manual.blocks("docs/drafters.md", "sh") if "torchrun" in own)
    own = f"{llama} -o {tmp_path}/two --steps 40 --work {tmp_path}/w {' '.join(SMALL)}"
    script = documented.replace("MODEL -o my-drafter", own).replace("node 4", "node 2")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with (log := tmp_path / "log").open("w") as file:
        launcher = psutil.Popen(["sh", "-c", script], env=env, stdout=file, stderr=file)
    addresses = set()

    def has_ended():
        with contextlib.suppress(psutil.Error):
            for process in (launcher, *launcher.children(recursive=True)):
                addresses.update(c.laddr.ip for c in process.net_connections() if not c.raddr)
        return launcher.poll() is not None

    wait_until(has_ended, 300)
    assert launcher.wait() == 0, log.read_text()[-3000:]
    assert addresses == {"127.0.0.1"}
    assert log.read_text().count("Wrote") == 1
    assert origin(tmp_path / "two")["processes"] == 2
    assert origin(tmp_path / "two")["held_out_tokens_per_pass"] > 1.2
    first, second = (
        {tuple(e.tokens.tolist()) for e in Store(tmp_path / f"w/rank-{rank}/answers").examples}
        for rank in (0, 1)
    )
    assert first and second and not first & second


def test_ddp_is_freed_before_its_process_group(train, llama, tmp_path, monkeypatch):
    """The other order deadlocks, but too rarely for a run of two processes to show it."""
    reducers, are_alive = [], []

    def recorded(*arguments, **keywords):
        model = DistributedDataParallel(*arguments, **keywords)
        reducers.append(weakref.ref(model.reducer))
        return model

    monkeypatch.setattr("torch.nn.parallel.DistributedDataParallel", recorded)
    # The last thing that a run does with its group.
    monkeypatch.setattr(dist, "barrier", lambda: are_alive.extend(bool(r()) for r in reducers))
    for name, value in loopback.environment(loopback.LOOPBACK).items():
        monkeypatch.setenv(name, value)
    dist.init_process_group("gloo", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    try:
        done = train(llama, tmp_path / "d", "--steps", "2")
    finally:
        dist.destroy_process_group()
    assert done.code == 0, done.err
    assert are_alive == [False]


def test_the_store_keeps_to_its_size_and_is_used_again(train, llama, tmp_path):
    data = tmp_path / "prompts.jsonl"
    data.write_text("".join(json.dumps({"question": f"What is {n}?"}) + "\n" for n in range(200)))
    shared = ["--steps", "2", "--data", data, "--work", tmp_path / "w"]
    done = train(llama, tmp_path / "a", *shared, "--store-gb", "0.0006")
    assert "the store is full" in done.err
    stores = [Store(tmp_path / "w/rank-0" / name) for name in ("held-out", "answers")]
    assert 5e5 < sum(store.nbytes for store in stores) <= 6e5
    assert "Going on from" in train(llama, tmp_path / "b", *shared, "--loss", "auf").err


@pytest.mark.parametrize(
    ("arguments", "report"),
    [
        ("--method dflash", "Each slot is right"),
        ("--method xpress", "Each slot is right"),
        ("--method dspine", "Each slot is right"),
        ("--method dedit --causal-editor --proposal-mix unsure", "of the edits harm"),
        ("--method flashmap --passes 2", "Each slot is right"),
        ("--method dflash --draft-context hybrid", "the gates are 50%, 50% open"),
    ],
)
def test_a_method_starts_from_a_backbone(train, trained, llama, tmp_path, arguments, report):
    """A tiny rate shows what the first step began with."""
    start = trained("llama", markov=False)
    brief = ["--steps", "4", "--learning-rate", "1e-7", "--init", start]
    done = train(llama, tmp_path / "d", *brief, *arguments.split())
    assert report in done.err
    assert done.out.count("identical") == 4
    assert origin(tmp_path / "d")["recipe"]["init"] == start.name
    before, after = (load_file(own / "model.safetensors") for own in (start, tmp_path / "d"))
    assert_close({name: after[name] for name in before}, before, atol=1e-5, rtol=0.01)


def test_an_interrupted_flashmap_resumes_in_its_second_stage(train, llama, tmp_path, monkeypatch):
    arguments, step = ["--steps", "20", "--method", "flashmap"], Trainer.step

    def failing(trainer, progress):
        if trainer.steps == 17:
            raise OSError("the power is off")
        return step(trainer, progress)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", failing)
        assert train(llama, tmp_path / "stopped", *arguments).code == 1
    assert "Going on from step 16" in train(llama, tmp_path / "stopped", *arguments).err
    train(llama, tmp_path / "whole", *arguments)
    assert weights(tmp_path / "stopped") == weights(tmp_path / "whole")


def test_two_seeds_can_learn_the_same_answers(train, llama, tmp_path):
    shared = ["--work", tmp_path / "w", "--answer-seed", "0"]
    train(llama, tmp_path / "a", *shared, "--steps", "2")
    done = train(llama, tmp_path / "b", *shared, "--training-minutes", "0.01", "--seed", "1")
    assert "Going on from" in done.err
    assert origin(tmp_path / "a")["answer_tokens"] == origin(tmp_path / "b")["answer_tokens"]


def test_only_a_drafter_is_replaced_and_only_when_asked(train, llama, tmp_path):
    assert "is not a drafter of accel's" in train(llama, llama, "--overwrite").err
    assert train(llama, tmp_path / "d", "--steps", "1").code == 0
    assert "--overwrite" in train(llama, tmp_path / "d", "--steps", "1").err
    assert train(llama, tmp_path / "d", "--steps", "2", "--overwrite").code == 0
    assert origin(tmp_path / "d")["steps"] == 2


def test_the_users_files_stay_and_what_comes_of_their_text_is_private(
    train, llama, tmp_path, monkeypatch
):
    output, work, step = tmp_path / "d", tmp_path / "d.work", Trainer.step
    prompts = "".join(json.dumps({"question": f"What is {n}?"}) + "\n" for n in range(200))

    def saving(trainer, progress):
        assert open_to_others(work) == []
        output.mkdir(exist_ok=True)
        (output / "prompts.jsonl").write_text(prompts)
        return step(trainer, progress)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", saving)
        assert train(llama, output, "--steps", "1").code == 0
    (work / "rank-0").mkdir(parents=True)
    (work / "rank-0/notes.txt").write_text("mine")
    again = train(llama, output, "--steps", "2", "--data", output / "prompts.jsonl", "--overwrite")
    assert again.code == 0, again.err
    assert (output / "prompts.jsonl").read_text() == prompts
    assert [path.name for path in work.rglob("*")] == ["rank-0", "notes.txt"]
    assert open_to_others(output) == [output / "prompts.jsonl"]
    train(llama, tmp_path / "next", "--steps", "1", "--init", output)
    assert open_to_others(tmp_path / "next") == []


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("--method eagle", "unknown method 'eagle'"),
        ("--draft-context cache", "unknown draft_context 'cache'"),
        ("--method flashmap --passes 3", "flashmap takes 1 to 2 passes"),
        ("--method dspine --passes 2", "--passes is for xpress"),
        ("--method xpress --causal-editor", "are for dedit"),
        ("--training-minutes 1 --steps 5", "in place of --minutes or --steps"),
        ("--init /no/such/drafter", "there is no folder"),
        ("--loss l1", "unknown loss 'l1'"),
        ("--steps 5 --minutes 1", "not both"),
        ("--minutes 0", "minutes must be a number above 0"),
        ("--drafts 40", "at most 31 drafts"),
        ("--data absent.jsonl", "there is no file"),
        ("--steps 1 --store-gb 1e-6", "--store-gb"),
    ],
)
def test_bad_options_get_one_line(train, llama, tmp_path, arguments, reason):
    done = train(llama, tmp_path / "d", *arguments.split())
    assert done.code == 1
    assert reason in done.err.splitlines()[-1]
    assert not (tmp_path / "d").exists()
