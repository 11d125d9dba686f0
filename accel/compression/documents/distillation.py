"""Distils full prefill into a student that reads its documents apart."""

import math
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from accel.compression.documents.passes import Passes
from accel.compression.documents.students import Student
from accel.data.document_sets import DocumentSet, Question, SetWriter
from accel.errors import AccelError
from accel.utils.progress import Progress
from drafters.train.loop import multiplies_bfloat16

QUESTIONS_IN_A_STEP, HELD_OUT_SETS, WARM_UP_STEPS = 7, 3, 10
# The planted facts have nothing more to teach after this.
MOST_STEPS = 3000
LABEL = "Training for documents"

# Some questions of a set, and the teacher's log-probabilities `[answer tokens, vocabulary]`.
Target = tuple[Sequence[Question], torch.Tensor]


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

    def draw(source: SetWriter) -> tuple[DocumentSet, list[Target]]:
        tokens = min(rng.randint(*student.set_tokens), context // 2)
        documents = source.draw(tokens, QUESTIONS_IN_A_STEP * student.steps_in_a_set, context)
        return documents, _taught(passes, documents)

    trials = [draw(held_out) for _ in range(HELD_OUT_SETS)]
    before = _mean_kl(student, passes, trials)
    # The last measurement takes no longer than the first.
    deadline = 2 * started + seconds - time.perf_counter()
    optimizer = torch.optim.AdamW(student.parameters(), betas=(0.9, 0.98), weight_decay=0.01)
    started, steps, done = time.perf_counter(), 0, 0.0
    while done < 1:
        for loss in _losses(student, passes, *draw(writer)):
            loss.backward()
            if not math.isfinite(torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)):
                raise AccelError(f"step {steps + 1} of the training gave no finite gradient")
            steps += 1
            pace = min(1, steps / WARM_UP_STEPS) * (1 - done)
            optimizer.param_groups[0]["lr"] = student.rate * pace
            optimizer.step()
            optimizer.zero_grad()
        spent = (time.perf_counter() - started) / max(deadline - started, 1e-9)
        done = max(spent, steps / MOST_STEPS)
        progress(LABEL, min(100, int(100 * done)), 100)
    figures = {"held_out_kl_before": before, "held_out_kl": _mean_kl(student, passes, trials)}
    return {"steps": steps} | {name: round(x, 4) for name, x in figures.items()}


def _autocast(passes: Passes) -> torch.autocast:
    device = passes.device
    return torch.autocast(device.type, torch.bfloat16, multiplies_bfloat16(device), False)


@torch.no_grad()
def _taught(passes: Passes, documents: DocumentSet) -> list[Target]:
    every, asked, targets = range(passes.depth), documents.questions, []
    text = [token for ids in (documents.start, *documents.documents) for token in ids]
    with _autocast(passes):
        history = passes.read(passes.embed([text], [0]), every)[1]
        for at in range(0, len(asked), QUESTIONS_IN_A_STEP):
            questions = asked[at : at + QUESTIONS_IN_A_STEP]
            x = passes.ask(passes.asking(documents, questions), every, history)
            targets.append((questions, passes.log_probs(x, questions)))
    return targets


def _losses(
    student: Student, passes: Passes, documents: DocumentSet, targets: Sequence[Target]
) -> Iterator[torch.Tensor]:
    """The mean KL of each step's answer tokens."""
    with torch.no_grad(), _autocast(passes):
        answer = student.prepare(documents)
    for questions, wanted in targets:
        with _autocast(passes):
            found = passes.log_probs(answer(questions), questions)
        yield F.kl_div(found, wanted, reduction="batchmean", log_target=True)


@torch.no_grad()
def _mean_kl(
    student: Student, passes: Passes, trials: Sequence[tuple[DocumentSet, list[Target]]]
) -> float:
    return statistics.fmean(float(x) for trial in trials for x in _losses(student, passes, *trial))
