"""From a packed checkpoint to the best student that its time allows."""

import gc
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from accel.compression.job import Job
from accel.compression.weights.calibration import compute_dtype
from accel.compression.weights.dense_checkpoint import DenseCheckpoint
from accel.compression.weights.distillation import memory
from accel.compression.weights.distillation.budget import Budget
from accel.compression.weights.distillation.examples import Examples
from accel.compression.weights.distillation.memory import SCALES, WEIGHTS
from accel.compression.weights.distillation.student import Student
from accel.compression.weights.distillation.targets import Targets
from accel.compression.weights.distillation.trainer import Trainer, held_out_kl
from accel.compression.weights.workspace import Workspace
from accel.io.packing_config import PackingConfig
from accel.runtime import ranks
from quant.methods.rrq import FIRST_CALIBRATED

# The shares of the training time that may go to held-out scores, and to saves for a resume.
SCORING_SHARE, SAVING_SHARE = 0.04, 0.02
MOST_SCORES, SAVE_SECONDS = 10, 30.0
# At more bits than this, bfloat16 products would add about as much KL as the weights have.
MOST_BITS_IN_BFLOAT16 = 6
# A token takes about this many times as long to train on as to score.
TRAINING_COST = 4
BEST = "best"


class Plan(NamedTuple):
    """What the first rank tells the others.

    Attributes:
        seconds: the budget.
        work: the folder from which a killed run resumes.
        student: the folder of the packed checkpoint, which stays as it is.
        calibrated_on: `[rows, length]`, if there was a calibration.
        used: the tokens of the user's data to skip, since the calibration and the probe have them.
    """

    seconds: float
    work: Path
    student: Path
    packing: PackingConfig
    calibrated_on: torch.Tensor | None
    used: int


class Outcome(NamedTuple):
    """Attributes:
    tensors: those that replace the student's, in a mapped file.
    record: for the manifest.
    failure: why there are no tensors, as a sentence's predicate.
    """

    tensors: dict[str, torch.Tensor]
    record: dict[str, Any]
    failure: str | None = None

    def discarded(self, failure: str) -> "Outcome":
        kl = {x: own | {"after": own["before"]} for x, own in self.record["held_out_kl"].items()}
        nothing = {"trained": "nothing", "steps": 0, "tokens": 0, "held_out_kl": kl}
        return Outcome({}, self.record | nothing, failure)


def judged_widths(packing: PackingConfig) -> tuple[int | None, ...]:
    """As in calibration, a nested format's ruinous widths get no say if it has others."""
    usable = tuple(bits for bits in packing.widths if bits >= FIRST_CALIBRATED)
    return usable or packing.widths or (None,)


@dataclass
class Distillation:
    """One rank's part. `mode` is the one that was asked for, and `needs` has each one's bytes."""

    job: Job
    source: DenseCheckpoint
    plan: Plan
    workspace: Workspace
    budget: Budget
    mode: str | None
    needs: dict[str, float]

    def __post_init__(self) -> None:
        self._is_first, self._widths = (
            not ranks.rank_and_count()[0],
            judged_widths(self.plan.packing),
        )
        self._label, self._steps, self._tokens = "Distilling: first score", 0, 0
        self._scoring_seconds = self._saving_seconds = 0.0

    def run(self) -> Outcome:
        plan, budget, dtype = self.plan, self.budget, self._dtype()
        examples = Examples(self.job, self.source, self.workspace, budget, dtype, plan.used)
        held_out, training = examples.gather(plan.calibrated_on)
        del examples
        gc.collect()
        failure = "left no time to train"
        if held_out and training and ranks.shared(budget.spent < budget.seconds):
            mode = self._fitting_mode()
            student = Student(self.source, plan.student, plan.packing, self.job.device, dtype)
            self._student, self._held_out = student, held_out
            # Scored again on a resume, which also times it.
            first = self._score(stops=True)
            if all(0 < kl < math.inf for kl in first):
                budget.counts |= {f"first_kl {at}": kl for at, kl in enumerate(first)}
                self._train(mode, training, first)
            elif budget.spent < budget.seconds:
                failure = f"cannot lower a held-out KL of {first[0]:g}"
            del self._student, student
        budget.save()
        if self._steps:
            failure = "found nothing better on held-out text"
        return self._outcome(held_out, training, failure)

    def _dtype(self) -> torch.dtype:
        packing = self.plan.packing
        layers = (packing.modules.get(name) for name in self.source.linears)
        bits = max(packing.widths, default=min((x.bits or 0 for x in layers if x), default=0))
        return compute_dtype(self.job.device) if bits <= MOST_BITS_IN_BFLOAT16 else torch.float32

    def _fitting_mode(self) -> str:
        """The same on all ranks. A resumed run that trained scales goes on with them."""
        free = memory.free_bytes(self.job.device)
        asked = self.mode or (SCALES if self.workspace.load(SCALES) else None)
        mode = memory.fitting_mode(asked, self.needs, free)
        if mode == SCALES and not asked:
            memory.warn_of_scales(self.needs, free)
        mode = SCALES if ranks.summed(mode == SCALES, self.job.device) else WEIGHTS
        self._room = free - self.needs[mode]
        return mode

    def _score(self, stops: bool = False) -> list[float]:
        def check() -> bool:
            self.budget.report(self._label)
            return not stops or self.budget.spent < self.budget.seconds

        began = self.budget.spent
        kl = held_out_kl(self._student, self._held_out, self._widths, check)
        self._scoring_seconds = self.budget.spent - began
        return kl

    def _trainer(self, mode: str, training: list[Targets], first: list[float]) -> Trainer:
        student, is_plainly_rounded = self._student, self.plan.calibrated_on is None
        if mode == WEIGHTS:
            student.train_weights()
        if saved := self.workspace.load(mode):
            student.restore(saved)
            self._steps, self._tokens = saved["counts"].tolist()
        first_kl = dict(zip(self._widths, first, strict=True))
        trainer = Trainer(student, training, first_kl, self._steps, is_plainly_rounded)
        row = student.token_values * training[0].ids.shape[1] * student.dtype.itemsize
        trainer.pass_rows = int(min(trainer.rows, self._room / row / memory.KEPT_VALUES))
        if not trainer.pass_rows:
            trainer.pass_rows = 1
            student.recompute_layers()
        return trainer

    def _train(self, mode: str, training: list[Targets], first: list[float]) -> None:
        budget, trainer = self.budget, self._trainer(mode, training, first)
        self._label = f"Distilling the {mode}"
        began = budget.counts.setdefault(f"{mode} began", budget.spent)
        scored_tokens = self._held_out.ids.numel()
        step = TRAINING_COST * self._scoring_seconds * trainer.tokens / scored_tokens
        scored_at = saved_at = budget.spent
        # A killed run's last steps may not have been scored.
        is_scored = not self._steps
        while True:
            budget.report(self._label)
            # The last score and its save come after the last step.
            now, end = budget.spent, budget.seconds - 1.5 * self._scoring_seconds
            gap = max((end - began) / MOST_SCORES, self._scoring_seconds / SCORING_SHARE)
            is_due, done = (
                scored_at + gap < now < end - gap / 2,
                (now - began) / max(end - began, 1e-9),
            )
            planned = self._steps + (end - now) / max(step, 1e-9)
            is_over, is_due, done, planned = ranks.shared((now + step > end, is_due, done, planned))
            if (is_over or is_due) and not is_scored:
                trainer.heed(kl := self._score())
                self._keep_if_best(mode, kl, first)
                scored_at, is_scored = budget.spent, True
                continue
            if is_over:
                break
            trainer.step(done, planned)
            step, is_scored = budget.spent - now, False
            self._steps, self._tokens = self._steps + 1, self._tokens + trainer.tokens
            if budget.spent - saved_at > max(SAVE_SECONDS, self._saving_seconds / SAVING_SHARE):
                self._save(mode)
                saved_at = budget.spent
        budget.finish(self._label)

    def _save(self, mode: str) -> None:
        """Without Adam's moments, which would triple the file and take only a few steps to find."""
        if self._is_first:
            began, counts = self.budget.spent, torch.tensor([self._steps, self._tokens])
            self.workspace.save(mode, self._student.state() | {"counts": counts})
            self._saving_seconds = self.budget.spent - began

    def _keep_if_best(self, mode: str, kl: list[float], first: list[float]) -> None:
        """No width may be worse than at first, and the sum of their shares must be the least."""
        if not self._is_first or not all(now <= was for now, was in zip(kl, first, strict=True)):
            return
        best = self.workspace.load(BEST)
        shares = [
            sum(now / was for now, was in zip(own, first, strict=True))
            for own in (kl, best["kl"].tolist() if best else first)
        ]
        if shares[0] < shares[1]:
            counts = torch.tensor([self._steps, self._tokens, mode == WEIGHTS])
            notes = {"kl": torch.tensor(kl, dtype=torch.float64), "counts": counts}
            self.workspace.save(BEST, dict(self._student.stored()) | notes)

    def _outcome(self, held_out: Targets | None, training: list[Targets], failure: str) -> Outcome:
        best = self.workspace.load(BEST) if self._is_first else None
        first = [self.budget.counts.get(f"first_kl {at}") for at in range(len(self._widths))]
        steps, tokens, has_weights = best.pop("counts").tolist() if best else (0, 0, False)
        pairs = zip(self._widths, first, best.pop("kl").tolist() if best else first, strict=True)
        record = {
            "trained": WEIGHTS if has_weights else SCALES,
            "steps": steps,
            "tokens": tokens,
            "processes": ranks.rank_and_count()[1],
            "source": self.job.source,
            "text_tokens": sum(x.ids.numel() for x in training),
            "held_out_tokens": held_out.ids.numel() if held_out else 0,
            "held_out_kl": {
                str(width or "all"): {"before": round(before, 6), "after": round(after, 6)}
                for width, before, after in pairs
                if before and after is not None
            },
        }
        return Outcome(best, record) if best else Outcome({}, record).discarded(failure)
