"""A real server learns its drafter, on a tiny model."""

import contextlib
import json
import random
import re
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import accel
from accel.io.drafter_files import DrafterFiles
from bench.serving.client import Client
from tests import tiny
from tests.commands.running import in_process
from tests.serving import servers
from tests.serving.agreement import drafter_rounds, greedy
from tests.serving.scripted_plugin import run_ahead

pytestmark = servers.needs_sglang
TOKENS, PATIENCE = 40, 600
SGLANG_FLAGS = "-- --max-total-tokens 8192 --enable-metrics"
HELD_OUT = [[7 * n + 1, 40 + n, 3 * n, 200 - n, 11] for n in range(6)]
UNRECORDED = {"accel_learn": False}


def metric(server, name):
    return Client(server.url, "any", None, 60).metrics()[f"sglang:accel_{name}"]


def trainer_of(server):
    trainer = psutil.Process(int(re.search(r"the trainer is process (\d+)", server.log)[1]))
    assert trainer in server.processes
    return trainer


@contextlib.contextmanager
def traffic(server, expected):
    """Random prompts, and among them the held-out ones, whose answers must never change."""
    is_over, chance = threading.Event(), random.Random(0)

    # The pauses leave time to the trainer.
    def send():
        while not is_over.wait(0.5):
            others = [[chance.randrange(256) for _ in range(6)] for _ in range(16)]
            replies = server.generate(others, TOKENS)
            assert all(len(reply["output_ids"]) == TOKENS for reply in replies)

    def check():
        while not is_over.wait(0.5):
            replies = server.generate(HELD_OUT, TOKENS, custom_params=UNRECORDED)
            assert [reply["output_ids"] for reply in replies] == expected

    def wait_until(condition):
        servers.wait_until(lambda: any(own.done() for own in loops) or condition(), PATIENCE)

    with ThreadPoolExecutor(2) as pool:
        loops = [pool.submit(send), pool.submit(check)]
        try:
            yield wait_until
        finally:
            is_over.set()
            for own in loops:
                own.result()


def rounds_alone(server):
    replies = server.generate(HELD_OUT, TOKENS, custom_params=UNRECORDED | {"alone": True})
    return sum(reply["meta_info"]["spec_verify_ct"] for reply in replies)


@pytest.fixture(scope="module")
def expected(llama):
    return [greedy(tiny.plain(llama), prompt, TOKENS) for prompt in HELD_OUT]


def test_it_learns_from_nothing_outlives_its_trainer_and_resumes(llama, expected, tmp_path):
    """The first server has the rounds of a GPU, which are recorded two steps late."""
    learnt, command = tmp_path / "learnt", (*servers.ACCEL_SERVE, llama)
    # A small budget shortens the queue that must fill while the trainer is stopped.
    flags = f"--learn {learnt} --learn-share 0.5 --learn-gb 0.25 {SGLANG_FLAGS}"
    env = servers.with_plugin(tmp_path, "scripted_plugin")
    with servers.running(command, flags, tmp_path, env) as server:
        trainer, unlimited = trainer_of(server), resource.RLIM_INFINITY
        # A limit on a file's size fails a write as a full disk does.
        trainer.rlimit(resource.RLIMIT_FSIZE, (50_000, unlimited))
        with run_ahead(server), traffic(server, expected) as wait_until:
            wait_until(lambda: "cannot save the new drafter" in server.log)
            assert metric(server, "swaps_total") == 0
            assert "the trainer is at step 0" in server.log
            assert [path.name for path in learnt.iterdir()] == [".learning"]
            trainer.rlimit(resource.RLIMIT_FSIZE, (unlimited, unlimited))
            wait_until(lambda: metric(server, "swaps_total") >= 2)

            trainer.send_signal(signal.SIGSTOP)
            wait_until(lambda: metric(server, "learn_dropped_total") > 0)
            trainer.kill()
            wait_until(lambda: "signal 9; serving goes on without learning" in server.log)
            wait_until(lambda: metric(server, "trainer_up") == 0)
        with run_ahead(server):
            served = rounds_alone(server)
        assert 0 < metric(server, "accepted_tokens_total") < metric(server, "drafted_tokens_total")
        assert min(metric(server, name) for name in ("kv_bytes", "tokens_per_pass")) > 0
    assert served < 0.85 * len(HELD_OUT) * (TOKENS - 1)

    stored = sum(drafter_rounds(llama, learnt, prompt, TOKENS) for prompt in HELD_OUT)
    first = (learnt / "model.safetensors").read_bytes()
    with servers.running(command, f"--kv int8 {flags}", tmp_path, env) as server:
        assert f"learning goes on from the drafter in {learnt}" in server.log
        assert rounds_alone(server) == pytest.approx(stored, rel=0.05)
    assert (learnt / "model.safetensors").read_bytes() == first


def test_the_benchmark_follows_a_server_that_starts_with_a_drafter(
    llama, trained, tmp_path, capsys
):
    start, learnt = trained("llama", steps=2), tmp_path / "learnt"
    before = (start / "model.safetensors").read_bytes()
    prompts = tmp_path / "sums.jsonl"
    prompts.write_text("\n".join(json.dumps({"prompt": f"{n} + {n**3}?"}) for n in range(999)))
    flags = f"--draft {start} --learn {learnt} --learn-share 0.5 {SGLANG_FLAGS}"
    with servers.running((*servers.ACCEL_SERVE, llama), flags, tmp_path) as server:
        server.generate(HELD_OUT * 8, TOKENS, custom_params=UNRECORDED)
        server.generate(list(range(100)), TOKENS)

        def buffered():
            server.generate([1], 2, custom_params=UNRECORDED)
            return metric(server, "learn_buffer_bytes")

        # Transcripts come in order, so the 48 refusals would be there by now.
        features = (100 + TOKENS) * 2 * 72
        servers.wait_until(lambda: buffered() > features, PATIENCE)
        assert buffered() < 2 * features

        sizes = ("--minutes", 0.1, "--probes", 2, "--held-out", 2, "--answer-tokens", TOKENS)
        streams = ("--prompts", prompts, "--prompts", "python", "--plot", tmp_path / "plot.svg")
        result = in_process(capsys, "accel-bench", "learn", server.url, *streams, *sizes, "--json")
        assert result.code == 0, result.err
        rows = json.loads(result.out)["results"]["learning"]
        assert [row["stream"] for row in rows] == ["sums"] * 3 + ["python"] * 2
        assert rows[-1]["answers_compared"] >= 16
        assert rows[-1]["answers_changed"] == 0
        assert "python, at the start" in (tmp_path / "plot.svg").read_text()

        expected = [reply["output_ids"] for reply in server.generate(HELD_OUT, TOKENS)]
        with traffic(server, expected) as wait_until:
            wait_until(lambda: metric(server, "swaps_total"))
    assert (start / "model.safetensors").read_bytes() == before
    assert DrafterFiles.find(learnt).shape == DrafterFiles.find(start).shape
    accel.load(llama, draft=learnt, device="cpu")
