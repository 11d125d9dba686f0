"""The trainer's loop: receive traffic, train within the compute share, save better drafters."""

import functools
import math
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from accel.config.recipe import Recipe
from accel.io import drafter_files
from accel.io.checkpoint import Checkpoint
from accel.io.drafter_files import DrafterFiles
from accel.train import design
from accel.train.online import folder, messages
from accel.train.online.job import Job
from drafters.dflash.shape import Shape, Tables
from drafters.online.learner import MIN_EXAMPLES, MIN_HELD_OUT, Evaluation, Learner
from drafters.online.replay import Replay

# Multipliers of `train-drafter`'s learning rate. A trained drafter has more to lose.
FRESH_RATE, TRAINED_RATE = 0.7, 0.3
# The server's sender needs a moment between two transcripts.
GAP_SECONDS, MAX_PREFILL_SECONDS, IDLE_SECONDS = 0.01, 0.25, 1.0


def fresh_shape(target: Checkpoint, serving_device: str) -> Shape:
    device = torch.device(serving_device)
    return design.shape_for(target, design.resolved(Recipe(), device), device)


class Pace:
    """Keeps the trainer to its `share` of the `cores`, or of a GPU's time.

    That is its only limit. It has the server's priority, since a lower one would leave it next to
    nothing on a busy machine.

    Attributes:
        threads: how many a step may use.
    """

    def __init__(self, share: float, cores: int, is_cpu: bool) -> None:
        self._share, self._cores, self._is_cpu = share, cores, is_cpu
        self.threads = max(1, math.ceil(share * cores))

    def rest(self, seconds: float, cpu_seconds: float) -> float:
        """How long to rest after a step. Time that it spent waiting for a core counts as rest."""
        used = min(cpu_seconds, seconds * self.threads) / self._cores if self._is_cpu else seconds
        return max(0.0, used / self._share - seconds)


class Training:
    def __init__(self, job: Job, traffic: Connection, reports: Connection) -> None:
        self._job, self._traffic, self._reports = job, traffic, reports
        self._target = Checkpoint(job.target_name, Path(job.target_folder))
        self._start = DrafterFiles.find(job.start) if job.start else None
        self._replay, device = Replay(job.replay_bytes), torch.device(job.device)
        self._pace = Pace(job.share, torch.get_num_threads(), device.type == "cpu")
        torch.set_num_threads(self._pace.threads)
        self._threads = self._pace.threads if device.type == "cpu" else 0
        self._step_seconds = self._cores = 0.0
        self._learner = self._new_learner(device)

    def run(self) -> None:
        """Loop until the server exits, which raises `EOFError` or `BrokenPipeError`."""
        while True:
            if not (self._job.share and self._learner.can_step):
                self._report(0)
                self._receive(IDLE_SECONDS)
                continue
            self._report(self._threads)
            started, cpu_started = time.monotonic(), time.process_time()
            if evaluation := self._learner.step():
                self._publish(evaluation)
            seconds, cpu_seconds = time.monotonic() - started, time.process_time() - cpu_started
            rest = self._pace.rest(seconds, cpu_seconds)
            self._step_seconds, self._cores = seconds + rest, cpu_seconds / (seconds + rest)
            if rest:
                self._report(0)
            self._receive(rest)

    def _new_learner(self, device: torch.device) -> Learner:
        recipe = design.resolved(Recipe(), torch.device(self._job.serving_device))
        assert recipe.learning_rate and recipe.batch and recipe.vocabulary
        start = self._start
        shape = start.shape if start else fresh_shape(self._target, self._job.serving_device)
        frozen = messages.unpack_tables(self._traffic.recv_bytes(), shape.vocabulary, device)
        network, tables = start.load(*frozen) if start else (None, Tables(*frozen))
        if start:
            vocabulary = 0 if tables.ids is None or tables.is_head_reduced else len(tables.ids)
        else:
            vocabulary = recipe.vocabulary if recipe.vocabulary < shape.vocabulary else 0
        rate = recipe.learning_rate * (TRAINED_RATE if start else FRESH_RATE)
        return Learner(shape, tables, network, self._replay, vocabulary, rate, recipe.batch)

    def _receive(self, seconds: float) -> None:
        """Receive traffic for `seconds`, and then briefly drain the backlog."""
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > -MAX_PREFILL_SECONDS:
            if not self._traffic.poll(max(left, GAP_SECONDS)):
                break
            self._replay.add(messages.unpack_transcript(self._traffic.recv_bytes()))
        self._replay.trim()

    def _publish(self, evaluation: Evaluation) -> None:
        score = (
            f"step {self._learner.steps:,} drafts {evaluation.new:.2f} tokens per pass on held-out "
            f"traffic, against {evaluation.live:.2f} now"
        )
        if not evaluation.is_better:
            self._report(self._threads, info=f"{score}, and is not used")
            return
        try:
            folder.replace(Path(self._job.folder), functools.partial(self._write, evaluation))
        except (OSError, ValueError) as error:
            warning = f"cannot save the new drafter, so the old one goes on serving: {error}"
            self._report(self._threads, warning=warning)
            return
        self._learner.live = evaluation.candidate
        self._report(self._threads, has_saved=True, info=f"{score}, and goes live")

    def _write(self, evaluation: Evaluation, staging: Path) -> None:
        tokens_per_pass = round(evaluation.new, 3)
        origin = {"served_steps": self._learner.steps, "held_out_tokens_per_pass": tokens_per_pass}
        drafter_files.write(staging, *evaluation.candidate, self._target, origin, self._start)

    def _report(self, threads: int, **more: Any) -> None:
        state = (threads, self._replay.nbytes, self._learner.steps, self._progress())
        self._reports.send_bytes(messages.Report(*state, **more).packed())

    def _progress(self) -> str:
        learner, (training, held_out) = self._learner, self._replay.counts
        if not self._job.share:
            waiting = "only collects, since --learn-share is 0"
        elif not (learner.steps or learner.can_step):
            waiting = f"waits for {MIN_EXAMPLES} answers to train on"
        elif not learner.can_step:
            waiting = "has used up its traffic, and waits for more"
        else:
            waiting = f"takes {self._step_seconds:.1f} s a step"
            waiting += f" on {self._cores:.2f} cores" if self._threads else ""
            waiting = waiting if learner.steps else "takes its first step"
        if not (self._job.share and learner.steps):
            comparison = ""
        elif held_out < MIN_HELD_OUT:
            comparison = f"; a comparison needs {MIN_HELD_OUT} held-out answers, of varied prompts"
        else:
            comparison = f"; the next comparison is at step {learner.next_evaluation:,}"
        return (
            f"is at step {learner.steps:,}, has {training:,} answers and {held_out} held out, "
            f"and {waiting}{comparison}"
        )
