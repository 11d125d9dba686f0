"""Chooses the source of drafts. They change no output, so only speed and memory decide."""

from statistics import mean
from typing import Any

from accel.config.draft import AUTO, LOOKUP, NGRAM
from accel.config.schema import NONE
from accel.hf.drafting import sources_for
from accel.io.checkpoint import Checkpoint
from accel.runtime.draft_sources import find_drafter
from accel.utils.progress import Progress
from bench.core import timing
from bench.core.results import Row
from bench.engines.answering import Answerer, Answers, Prompts, seconds_per_token
from bench.speed import acceptance
from bench.speed.speculation import batches_of, take_turns
from bench.tune.mixes import MARGIN
from bench.tune.text import Text

ANSWER_TOKENS = 96


def choose(
    model: Any, target: Checkpoint, text: Text, spare_bytes: float, progress: Progress
) -> tuple[str | None, list[Row]]:
    """The fastest value for the `draft` option, and a row for each measurement."""
    variants = {NONE: {}, **{name: sources_for(None, model, name) for name in (LOOKUP, NGRAM)}}
    files = find_drafter(AUTO, target)
    if files and sum(path.stat().st_size for path in files.folder.iterdir()) <= spare_bytes:
        variants[AUTO] = sources_for(files, model, AUTO)
    answerers = {name: Answerer(model, sources=sources) for name, sources in variants.items()}
    answers = answered(answerers, text.prompts, "Timing drafts", progress)
    best = NONE
    for name in answers:
        if _pace(answers[best]) > MARGIN * _pace(answers[name]):
            best = name
    rows = _rows("choosing", answers)
    if best != NONE:
        pair = {name: answerers[name] for name in (NONE, best)}
        answers = answered(pair, text.held_out_prompts, "Confirming drafts", progress)
        rows += _rows("held out", answers)
        best = best if _pace(answers[NONE]) > _pace(answers[best]) else NONE
    return None if best == NONE else best, rows


def answered(
    answerers: dict[str, Answerer], prompts: Prompts, label: str, progress: Progress
) -> dict[str, list[Answers]]:
    batches = batches_of(prompts, 1, len(prompts))
    return take_turns(answerers, batches, ANSWER_TOKENS, label, progress)


def _pace(answers: list[Answers]) -> float:
    """Seconds per token, with equal weight for each prompt."""
    return mean(answer.seconds_per_token for answer in answers)


def _rows(prompts: str, answers: dict[str, list[Answers]]) -> list[Row]:
    seconds = seconds_per_token(answers)
    return [
        {
            "prompts": prompts,
            "draft": name,
            "over_no_drafts": timing.ratio(seconds[NONE], seconds[name]),
            "repetition": acceptance.repetition(rounds),
        }
        for name, rounds in answers.items()
    ]
