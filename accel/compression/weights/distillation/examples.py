"""Gathers text with the teacher's predictions in the workspace, for a share of the time."""

import functools
import math
import shutil
from contextlib import ExitStack, suppress
from dataclasses import replace

import torch

from accel.compression.job import Job
from accel.compression.weights import text
from accel.compression.weights.dense_checkpoint import DenseCheckpoint
from accel.compression.weights.distillation import targets
from accel.compression.weights.distillation.budget import Budget, OutOfTimeError
from accel.compression.weights.distillation.targets import Targets
from accel.compression.weights.streamed import StreamedModel
from accel.compression.weights.workspace import Workspace
from accel.data import corpus
from accel.runtime import ranks

LABEL = "Distilling: text and targets"
HELD_OUT = "held-out"
# Shares of the time: for all of this, for the teacher alone, and after which a round is given up.
# Training takes about four times as long as the teacher, and could not read more text even once.
TEXT_SHARE, TEACHER_SHARE, LAST_SHARE = 0.4, 0.18, 0.6
# A kill loses the round that it ends. Rounds last this long, or longer if there would be too many.
ROUND_SECONDS, MOST_ROUNDS = 60.0, 16
DISK_SHARE = 0.25
# On a CPU and on a GPU: the held-out tokens, and the tokens for which the teacher reads its files.
HELD_OUT_TOKENS, PASS_TOKENS = (2048, 16384), (8192, 32768)
LEAST_ROWS = 4


class Examples:
    """Each rank writes its own text, and any rank may train on it.

    Args:
        dtype: the teacher's.
        used: the tokens of the user's data to skip.
    """

    def __init__(
        self,
        job: Job,
        source: DenseCheckpoint,
        workspace: Workspace,
        budget: Budget,
        dtype: torch.dtype,
        used: int,
    ) -> None:
        self._job = replace(job, progress=lambda *unused: self._check())
        self._source, self._workspace, self._budget = source, workspace, budget
        self._teacher, self._is_gpu = (
            StreamedModel(source, job.device, dtype),
            job.device.type != "cpu",
        )
        self._length = min(text.ROW_TOKENS, job.checkpoint.model_spec.context)
        self._rank, self._ranks = ranks.rank_and_count()
        self._limit, self._stack = 1.0, ExitStack()
        self._writer = functools.cache(
            lambda: text.load_writer(self._job, source, workspace.folder, self._stack)
        )
        budget.counts = {"drawn": used, "teaching": 0.0} | budget.counts

    def gather(self, calibrated_on: torch.Tensor | None) -> tuple[Targets | None, list[Targets]]:
        """The held-out examples, and the others in mapped files. With little time there are none.

        `calibrated_on` `[rows, length]` is text that need not be written first.
        """
        with self._stack:
            with suppress(OutOfTimeError):
                if not self._rank and not self._workspace.load(HELD_OUT):
                    self._hold_out()
            self._budget.agree()
            with suppress(OutOfTimeError):
                if calibrated_on is not None:
                    self._teach("calibration", calibrated_on, self._rank, self._ranks)
            while rows := self._next_round():
                with suppress(OutOfTimeError):
                    self._round(rows)
            self._writer.cache_clear()
        self._budget.finish(LABEL, TEXT_SHARE)
        held_out, *others = map(self._workspace.load, [HELD_OUT, *ranks.shared(self._names())])
        return Targets(**held_out) if held_out else None, [Targets(**x or {}) for x in others]

    def _check(self) -> None:
        self._budget.report(LABEL, TEXT_SHARE)
        self._budget.check(self._limit)

    def _names(self) -> list[str]:
        return sorted(path.stem for path in self._workspace.folder.glob("examples-*.safetensors"))

    def _hold_out(self) -> None:
        rows, began = -(-HELD_OUT_TOKENS[self._is_gpu] // self._length), self._budget.spent
        self._save(HELD_OUT, self._write(rows, self._draw(rows, 1)))
        self._budget.counts["row_seconds"] = (self._budget.spent - began) / rows
        self._budget.save()

    def _next_round(self) -> int:
        """The rows that each rank writes next, if any. It waits for all ranks."""
        ranks.summed(0, self._job.device)
        budget, names = self._budget, self._names()
        budget.agree()
        self._limit = LAST_SHARE if names else 1.0
        left = TEXT_SHARE * budget.seconds - budget.spent
        longest = max(ROUND_SECONDS, TEXT_SHARE * budget.seconds / MOST_ROUNDS)
        rows = min(left, longest) / budget.counts.get("row_seconds", math.inf)
        rows = min(rows, self._room(names) / self._ranks / self._length / targets.TOKEN_BYTES)
        if "teacher_row_seconds" in budget.counts:
            teaching = TEACHER_SHARE * budget.seconds - budget.counts["teaching"]
            rows = min(rows, teaching / budget.counts["teacher_row_seconds"])
        # A writer's last batch takes nearly as long however empty it is.
        batch = -(-corpus.TRAINING_BATCH * corpus.TRAINING_ANSWER_TOKENS // self._length)
        rows = rows // batch * batch or rows if rows >= LEAST_ROWS else 0
        if not names and budget.spent < budget.seconds:
            rows = max(rows, LEAST_ROWS)
        return ranks.shared(int(rows))

    def _room(self, names: list[str]) -> float:
        """The bytes that more examples may take."""
        folder = self._workspace.folder
        taken = sum((folder / f"{name}.safetensors").stat().st_size for name in names)
        return DISK_SHARE * (shutil.disk_usage(folder).free + taken) - taken

    def _round(self, rows: int) -> None:
        began, skipped = self._budget.spent, self._draw(rows, self._ranks)
        self._teach(str(skipped), self._write(rows, skipped))
        self._budget.counts["row_seconds"] = (self._budget.spent - began) / rows

    def _draw(self, rows: int, writers: int) -> int:
        """Reserves a stretch of the data for each of the first ranks. Gives this one's start."""
        size, counts = rows * self._length + corpus.DRAW_MARGIN, self._budget.counts
        first, counts["drawn"] = counts["drawn"], counts["drawn"] + writers * size
        self._budget.save()
        return int(first + self._rank * size)

    def _write(self, rows: int, skipped: int) -> torch.Tensor:
        self._check()
        job, tokenizer = self._job, self._job.checkpoint.tokenizer
        sequences = corpus.training_sequences(
            self._writer,
            tokenizer,
            job.samples,
            job.checkpoint.model_spec.context,
            rows * self._length,
            job.progress,
            is_varied=True,
            skipped=skipped,
        )
        return text.rows_of(sequences, tokenizer, self._length, rows)

    def _teach(self, name: str, ids: torch.Tensor, first: int = 0, stride: int = 1) -> None:
        """Of the parts of `ids` `[rows, length]`, it takes every `stride`th from `first`."""
        parts = ids.tensor_split(-(-ids.numel() // PASS_TOKENS[self._is_gpu]))
        for index in range(first, len(parts), stride):
            began, counts = self._budget.spent, self._budget.counts
            if counts["teaching"] > TEACHER_SHARE * self._budget.seconds:
                return
            if (own := f"examples-{name}-{index}") not in self._names():
                self._save(own, parts[index])
                counts["teaching"] += (seconds := self._budget.spent - began)
                counts["teacher_row_seconds"] = seconds / len(parts[index])
                self._limit = LAST_SHARE

    def _save(self, name: str, ids: torch.Tensor) -> None:
        found = targets.predict(self._teacher, self._source, ids, self._check)
        self._workspace.save(name, found._asdict())
