"""Packs the layers, distils them, and writes whichever checkpoint is better as it is stored."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from accel.compression.job import Job
from accel.compression.weights.distillation import memory
from accel.compression.weights.distillation.budget import Budget
from accel.compression.weights.distillation.run import Distillation, Outcome, Plan, judged_widths
from accel.compression.weights.packing import LayerPacking
from accel.compression.weights.recipe import Recipe
from accel.compression.weights.workspace import Workspace, writing_in
from accel.data import corpus
from accel.errors import AccelError, explained, warn
from accel.io import shards
from accel.io.checkpoint import Checkpoint
from accel.runtime import ranks

_OUT_OF_MEMORY = "distillation ran out of memory, and will resume, also with distill_mode='scales'"


class DistilledPacking(LayerPacking):
    """The first rank calls `prepare` and `write`, and the others call `assist`."""

    def __init__(self, job: Job, recipe: Recipe, minutes: float, mode: str | None) -> None:
        super().__init__(job, recipe)
        self._minutes, self._mode = minutes, mode
        self._needs = memory.needs(self._source, recipe)
        # Checked again later, but a refusal should not wait for the calibration.
        memory.fitting_mode(mode, self._needs, memory.free_bytes(job.device))

    def prepare(self, is_calibrated: bool) -> Sequence[Sequence[int]]:
        job, rows = self._job, super().prepare(is_calibrated)
        if not self._workspace:
            self._workspace = self._open_workspace()
        work = self._workspace.folder / "distillation"
        with writing_in(work):
            shutil.rmtree(student := work / "student", ignore_errors=True)
            student.mkdir(parents=True)
            self._budget = budget = Budget(Workspace(work), 60 * self._minutes, job.progress)
            began = budget.spent
            packing = self._pack(student)
        packing = self._scored(student, packing)
        # To write and score the result takes about as long again.
        budget.seconds = max(budget.seconds - (budget.spent - began), 1e-3)
        used = sum(map(len, rows)) + self._probe.numel() + corpus.DRAW_MARGIN if rows else 0
        calibrated_on = torch.tensor(rows) if rows else None
        self._plan = Plan(budget.seconds, work, student, packing, calibrated_on, used)
        self._outcome = self._distil(ranks.shared(self._plan), budget)
        return rows

    def assist(self) -> None:
        self._distil(ranks.shared(None), None)

    def _distil(self, plan: Any, budget: Budget | None) -> Outcome:
        job = self._job
        if ranks.summed(not plan.student.is_dir(), job.device):
            raise AccelError(f"{job.output} must be on a file system that all processes share")
        workspace = Workspace(plan.work)
        budget = budget or Budget(workspace, plan.seconds, job.progress)
        budget.agree()
        with explained(_OUT_OF_MEMORY, torch.OutOfMemoryError):
            return Distillation(
                job, self._source, plan, workspace, budget, self._mode, self._needs
            ).run()

    def write(self, folder: Path) -> dict[str, Any]:
        outcome, before = self._outcome, self._plan.packing
        settings = [str(width or "all") for width in judged_widths(before)]
        self._copy(folder, outcome.tensors)
        after = self._scored(folder, before) if outcome.tensors else before
        # The probe has had no say in the training, and is scored from the files.
        if not all(after.kl[setting] <= before.kl[setting] for setting in settings):
            outcome, after = outcome.discarded("made the probe's KL worse"), before
            self._copy(folder, {})
        if outcome.failure:
            warn(f"distill_minutes={self._minutes:g} {outcome.failure}, so it changed no weights")
        elif self._mode not in (None, trained := outcome.record["trained"]):
            warn(f"a stopped run has trained the {trained}, and its result is the best and is kept")
        record = outcome.record | {
            "minutes": round(self._budget.spent / 60, 2),
            "probe_kl": {x: {"before": before.kl[x], "after": after.kl[x]} for x in settings},
        }
        return self._finish(folder, after) | {"distillation": record}

    def _copy(self, folder: Path, trained: Mapping[str, torch.Tensor]) -> None:
        """The student's files, with the `trained` tensors in place of its own."""
        student = self._plan.student
        own = shards.Shards(Checkpoint("", student).weight_files())
        shards.write(folder, ((name, trained.get(name, x)) for name, x in own.views(own.shapes)))
        for path in student.glob("*config.json"):
            shutil.copyfile(path, folder / path.name)
