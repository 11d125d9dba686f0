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
from drafters.online.learner import Evaluation, Learner
from drafters.online.replay import Replay

# Multipliers of `train-drafter`'s learning rate. A trained drafter has more to lose.
FRESH_RATE, TRAINED_RATE = 0.7, 0.3
# The server's sender needs a moment between two transcripts.
GAP_SECONDS, MAX_PREFILL_SECONDS, IDLE_SECONDS = 0.01, 0.25, 1.0


def fresh_shape(target: Checkpoint, serving_device: str) -> Shape:
    device = torch.device(serving_device)
    return design.shape_for(target, design.resolved(Recipe(), device), device)


def allowance(share: float, cores: int, is_cpu: bool) -> tuple[int, float]:
    """The threads that a step may use, and the share of the time that steps may take."""
    threads = max(1, math.ceil(share * cores))
    return threads, share * cores / threads if is_cpu else share


class Training:
    def __init__(self, job: Job, traffic: Connection, reports: Connection) -> None:
        self._job, self._traffic, self._reports = job, traffic, reports
        self._target = Checkpoint(job.target_name, Path(job.target_folder))
        self._start = DrafterFiles.find(job.start) if job.start else None
        self._replay, device = Replay(job.replay_bytes), torch.device(job.device)
        threads, self._duty = allowance(job.share, torch.get_num_threads(), device.type == "cpu")
        torch.set_num_threads(threads)
        self._threads = threads if device.type == "cpu" else 0
        self._learner = self._new_learner(device)

    def run(self) -> None:
        """Loop until the server exits, which raises `EOFError` or `BrokenPipeError`."""
        while True:
            if not (self._duty and self._learner.can_step):
                self._report(0)
                self._receive(IDLE_SECONDS)
                continue
            self._report(self._threads)
            started = time.monotonic()
            if evaluation := self._learner.step():
                self._publish(evaluation)
            if rest := (time.monotonic() - started) * (1 / self._duty - 1):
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
        report = messages.Report(threads, self._replay.nbytes, self._learner.steps, **more)
        self._reports.send_bytes(report.packed())
