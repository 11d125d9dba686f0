"""Distils full prefill into a student that reads its documents apart."""

import itertools
import math
import random
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from accel.compression.documents.passes import Passes
from accel.compression.documents.students import Student
from accel.data.document_sets import DocumentSet, SetWriter
from accel.errors import AccelError
from accel.utils.progress import Progress
from drafters.train.loop import multiplies_bfloat16

QUESTIONS, HELD_OUT_SETS, WARM_UP_STEPS = 20, 6, 10
# Planted values are learnt from the truth. On SmolLM2-360M that closed two thirds of the gap to
# full prefill in 57 steps, in which full prefill's own predictions for them closed none.
TRUTH_WEIGHT = 0.3
# The planted facts have nothing more to teach after this.
MOST_STEPS = 3000
LABEL = "Training for documents"


def distil(
    student: Student,
    passes: Passes,
    writer: SetWriter,
    held_out: SetWriter,
    context: int,
    seconds: float,
    progress: Progress,
) -> dict[str, Any]:
    """Trains for about so many `seconds`, and returns the figures for the manifest."""
    started, rng = time.perf_counter(), random.Random(0)

    def draw(source: SetWriter) -> tuple[DocumentSet, torch.Tensor]:
        # Most sets are short, since reading them teaches nothing.
        least, most = student.set_tokens
        tokens = min(int(least * (most / least) ** rng.random() ** 3), context // 2)
        documents = source.draw(tokens, QUESTIONS, context)
        return documents, _taught(passes, documents)

    trials = [draw(held_out) for _ in range(HELD_OUT_SETS)]
    before = _held_out(student, passes, trials)
    # The last measurement takes no longer than the first.
    deadline = 2 * started + seconds - time.perf_counter()
    optimizer = torch.optim.AdamW(student.parameters(), betas=(0.9, 0.98), weight_decay=0.01)
    started, steps, done = time.perf_counter(), 0, 0.0
    while done < 1:
        kl, fact_loss = _losses(student, passes, *draw(writer))
        (kl + TRUTH_WEIGHT * fact_loss).backward()
        steps += 1
        if not math.isfinite(torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)):
            raise AccelError(f"step {steps} of the training gave no finite gradient")
        optimizer.param_groups[0]["lr"] = student.rate * min(1, steps / WARM_UP_STEPS) * (1 - done)
        optimizer.step()
        optimizer.zero_grad()
        spent = (time.perf_counter() - started) / max(deadline - started, 1e-9)
        done = max(spent, steps / MOST_STEPS)
        progress(LABEL, min(100, int(100 * done)), 100)
    earlier = {f"{name}_before": x for name, x in before.items()}
    return {"steps": steps} | earlier | _held_out(student, passes, trials)


def _autocast(passes: Passes) -> torch.autocast:
    device = passes.device
    return torch.autocast(device.type, torch.bfloat16, multiplies_bfloat16(device), False)


@torch.no_grad()
def _taught(passes: Passes, documents: DocumentSet) -> torch.Tensor:
    """Full prefill's `Passes.log_probs`."""
    every = range(passes.depth)
    text = [token for ids in (documents.start, *documents.documents) for token in ids]
    with _autocast(passes):
        history = passes.read(passes.embed([text], [0]), every)[1]
        x = passes.ask(passes.asking(documents), every, history)
        return passes.log_probs(x, documents.questions)


def _losses(
    student: Student, passes: Passes, documents: DocumentSet, wanted: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean KL from `wanted` where no planted value is due, and those values' cross-entropy."""
    with _autocast(passes):
        found = passes.log_probs(student(documents), questions := documents.questions)
    ends = itertools.accumulate(question.answer_tokens + 1 for question in questions)
    facts = {end - 2: x.ids[-1] for end, x in zip(ends, questions, strict=True) if x.is_fact}
    others = [row for row in range(len(found)) if row not in facts]
    kl = F.kl_div(found[others], wanted[others], reduction="batchmean", log_target=True)
    return kl, -found[list(facts), list(facts.values())].sum() / max(1, len(facts))


@torch.no_grad()
def _held_out(
    student: Student, passes: Passes, trials: Sequence[tuple[DocumentSet, torch.Tensor]]
) -> dict[str, float]:
    losses = zip(*(_losses(student, passes, *trial) for trial in trials), strict=True)
    means = (round(statistics.fmean(map(float, own)), 4) for own in losses)
    return dict(zip(("held_out_kl", "held_out_fact_loss"), means, strict=True))
