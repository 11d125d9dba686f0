"""Each setting answers greedily, and the whole model then reads what it wrote."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import NamedTuple

import torch

from accel.io.checkpoint import Checkpoint
from accel.utils.progress import Progress
from bench.core import timing
from bench.core.candidates import check_length
from bench.core.log_probs import Passage, decoded_log_probs, mean_kl
from bench.core.results import Row, Section
from bench.engines.answering import Answers, Prompts, seconds_per_token
from bench.lossy.settings import WHOLE, Setting
from bench.quality.accuracy import final_number, graded
from bench.speed.speculation import batches_of, take_turns

BATCH = 8


class Work(NamedTuple):
    """The loss is measured on `answers` prompts, and the first `rounds` are timed one by one.

    `expected` has each prompt's right number, or is empty.
    """

    prompts: Prompts
    expected: Sequence[Decimal]
    answers: int
    rounds: int
    tokens: int


class _Read(NamedTuple):
    """One answer. The sums are over its tokens."""

    tokens: list[int]
    agreeing: int
    kl: float


def comparison(
    target: Checkpoint, settings: Mapping[str, Setting], work: Work, progress: Progress
) -> Section:
    check_length(target, max(map(len, work.prompts)) + work.tokens)
    timed = take_turns(
        settings, batches_of(work.prompts, 1, work.rounds), work.tokens, "Timing", progress
    )
    seconds, prompts = seconds_per_token(timed), work.prompts[: work.answers]
    rows: list[Row] = []
    grades: dict[str, list[bool]] = {}
    for name, setting in settings.items():
        read: list[_Read] = []
        for at in range(0, len(prompts), BATCH):
            read += _answered(setting, prompts[at : at + BATCH], work.tokens)
            progress(f"Answering, {name}", len(read), len(prompts))
        tokens = sum(len(answer.tokens) for answer in read)
        row = {"setting": name} | _savings(timed[name])
        row["over_whole_model"] = timing.ratio(seconds[WHOLE], seconds[name])
        row["top1_agreement"] = sum(answer.agreeing for answer in read) / tokens
        row["kl"] = sum(answer.kl for answer in read) / tokens
        if work.expected:
            texts = target.tokenizer.batch_decode(
                [x.tokens for x in read], skip_special_tokens=True
            )
            grades[name] = [
                final_number(x) == n for x, n in zip(texts, work.expected, strict=False)
            ]
            row |= graded(grades[name], grades[WHOLE])
        rows.append(row)
    title = (
        f"Lossy decoding of {target.name}: the loss on {len(prompts)} answers of up to "
        f"{work.tokens} tokens; speeds are the median (lowest–highest) of {work.rounds}"
    )
    return Section("lossy", title, rows)


def _savings(answers: Sequence[Answers]) -> Row:
    tokens = sum(len(answer.rows[0]) for answer in answers)
    passes = sum(answer.passes + answer.drafts.model_passes for answer in answers)
    skipped = sum(answer.skipped_layers * len(answer.rows[0]) for answer in answers)
    return {"passes_per_token": passes / tokens, "layers_skipped": skipped / tokens}


def _answered(setting: Setting, prompts: Prompts, tokens: int) -> Iterator[_Read]:
    """A token's KL is from the whole model's prediction to the one that it was chosen by."""
    revealed: list[dict[int, torch.Tensor]] = [{} for _ in prompts]

    def keep(row: int, index: int, logits: torch.Tensor) -> None:
        revealed[row][index - len(prompts[row])] = logits.to("cpu", copy=True)

    if setting.blocks:
        setting = replace(setting, blocks=replace(setting.blocks, on_reveal=keep))
    for prompt, answer, own in zip(
        prompts, setting.answer(prompts, tokens).rows, revealed, strict=True
    ):
        if len(answer) == 1:
            yield _Read(answer, 1, 0.0)
            continue
        # The first token comes from the prompt's pass, which is whole.
        passage = Passage(torch.tensor([*prompt, *answer[:-1]]), len(prompt))
        chosen_by = whole = decoded_log_probs(setting.model, passage)[0]
        if setting.exits:
            with setting.applied():
                chosen_by = decoded_log_probs(setting.model, passage)[0]
        elif own:
            chosen_by = torch.stack([own.get(index, row) for index, row in enumerate(whole, 1)])
        agreeing = int((whole.argmax(1) == torch.tensor(answer[1:])).sum())
        yield _Read(answer, 1 + agreeing, mean_kl(whole, chosen_by) * len(whole))
