"""One step of distillation, and a student's held-out KL. Each rank takes its share of the rows."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence

import torch

from accel.compression.weights.distillation.student import Student
from accel.compression.weights.distillation.targets import Targets, summed_kl
from accel.runtime import ranks

# Adam's rate for each kind of parameter, tuned on SmolLM2-135M at 3 bits. A latent weight counts in
# levels. So does a dense one, but no rounding holds back its noise. The others are logarithms of
# factors. All rates but the first are those at a KL of `TUNED_KL`: the errors that they make up for
# go with the KL's square root.
RATES = {
    "latent": 0.02,
    "dense": 0.0005,
    "group": 0.001,
    "shift": 0.001,
    "row": 0.0003,
    "rotation": 0.0007,
    "vector": 0.0005,
}
TUNED_KL, MOST_KL = 0.2, 0.5
# Plain rounding has no feedback to undo, and leaves errors that scales can repair.
PLAIN_GAIN = 4.0
# A changed code or scale undoes the error feedback around it, so noise must rarely change one.
# Its random walk goes with the square root of the steps, and a longer run's rates fall by as much.
TUNED_STEPS, LEAST_STEPS = 115, 40
BETAS, WARM_UP_STEPS = (0.8, 0.99), 3
# A step has this many tokens, times the square root of all the text's.
BATCH_FACTOR = 3


def held_out_kl(
    student: Student, held_out: Targets, widths: Sequence[int | None], check: Callable[[], bool]
) -> list[float]:
    """At each width. They are NaN on all ranks if `check` says on any that the time is over."""
    rank, count = ranks.rank_and_count()
    totals, own = (
        torch.zeros(len(widths), device=student.device),
        held_out.rows(slice(rank, None, count)),
    )
    with torch.no_grad():
        for (index, width), first in itertools.product(
            enumerate(widths), range(0, len(own.ids), 2)
        ):
            part = own.rows(slice(first, first + 2))
            totals[index] += (
                summed_kl(student.logits(part.ids, width), part) if check() else math.nan
            )
    ranks.sum_in_place([totals])
    return [total / held_out.ids.numel() for total in totals.tolist()]


class Trainer:
    """Lowers the sum of each width's KL as a share of its `first_kl`.

    Args:
        steps: those that an earlier run has taken, whose rows are passed over.

    Attributes:
        rows: this rank's in a step.
        pass_rows: the most of them that go through the model together.
    """

    def __init__(
        self,
        student: Student,
        examples: Sequence[Targets],
        first_kl: dict[int | None, float],
        steps: int,
        is_plainly_rounded: bool,
    ) -> None:
        self._student, self._first_kl = student, first_kl
        self._weights = {width: 1 / kl for width, kl in first_kl.items()}
        size = (min(*first_kl.values(), MOST_KL) / TUNED_KL) ** 0.5
        size *= PLAIN_GAIN if is_plainly_rounded else 1
        groups = [
            {"params": [*own.values()], "peak": RATES[kind] * (1 if kind == "latent" else size)}
            for kind, own in student.parameters().items()
            if own
        ]
        # A large model's gradients are far below the usual epsilon.
        self._optimizer = torch.optim.Adam(groups, betas=BETAS, eps=1e-14, fused=True)
        self._taken, (rank, self._ranks) = 0, ranks.rank_and_count()
        tokens, length = sum(x.ids.numel() for x in examples), examples[0].ids.shape[1]
        self.rows = self.pass_rows = max(
            1, round(BATCH_FACTOR * tokens**0.5 / length / self._ranks)
        )
        self.tokens = self.rows * self._ranks * length
        start = steps * self.rows * self._ranks + rank
        self._order = itertools.islice(_endless_rows(examples), start, None, self._ranks)

    def step(self, done: float, planned: float) -> None:
        """`done` is the share of the training time that is spent, which has `planned` steps."""
        batch = Targets.joined(list(itertools.islice(self._order, self.rows)))
        for width, weight in self._weights.items():
            for first in range(0, self.rows, self.pass_rows):
                part = batch.rows(slice(first, first + self.pass_rows))
                summed_kl(self._student.logits(part.ids, width), part, weight / self.tokens)
        groups = self._optimizer.param_groups
        parameters = [x for group in groups for x in group["params"]]
        for x in parameters:
            # All ranks must sum the same tensors, also those that only some have used.
            x.grad = torch.zeros_like(x) if x.grad is None else x.grad
        ranks.sum_in_place(x.grad for x in parameters)
        # A gradient that overflows anywhere in a matrix shows in its rows' gains.
        small = [x.grad.sum() for x in parameters if x.shape[1:] in ((), (1,))]
        if torch.stack(small).isfinite().all():
            self._taken += 1
            pace = (TUNED_STEPS / max(planned, LEAST_STEPS)) ** 0.5 * (1 - done)
            for group in groups:
                group["lr"] = group["peak"] * min(1, self._taken / WARM_UP_STEPS) * pace
            self._optimizer.step()
            for matrix in self._student.matrices.values():
                matrix.round()
        self._optimizer.zero_grad()

    def heed(self, kl: Sequence[float]) -> None:
        """Slows down if any width's held-out `kl` is above its first, and favours those widths."""
        pairs = zip(self._first_kl.items(), kl, strict=True)
        worse = [width for (width, first), now in pairs if not now <= first]
        for width in worse if len(worse) < len(kl) else ():
            self._weights[width] *= 4
        for group in self._optimizer.param_groups if worse else ():
            group["peak"] /= 2


def _endless_rows(examples: Sequence[Targets]) -> Iterator[Targets]:
    """Every row comes once in each epoch."""
    rng, places = random.Random(0), [(x, row) for x in examples for row in range(len(x.ids))]
    while True:
        rng.shuffle(places)
        yield from (own.rows(slice(row, row + 1)) for own, row in places)
