"""What speculation gains on each task, and whether it changed the output."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from accel.options import LOOKUP
from accel.progress import Progress
from bench import timing
from bench.answering import AlwaysWrong, Answerer, Answers, Prompts
from bench.candidates import Candidate, check_length
from bench.results import Row, Section
from bench.speed import BFLOAT16, FLOAT32
from drafters.lookup import Lookup

# What transformers' documentation suggests.
PEER_LOOKUP = {"prompt_lookup_num_tokens": 10}
WARM_UP_TOKENS = 4


def speculation(
    chosen: Sequence[Candidate],
    tasks: Mapping[str, Prompts],
    batch: int,
    tokens: int,
    rounds: int,
    with_transformers: bool,
    with_always_wrong: bool,
    progress: Progress,
) -> Section:
    """Each round answers a task's next `batch` prompts, going round them if need be."""
    checkpoint = chosen[0].checkpoint
    check_length(checkpoint, max(len(p) for prompts in tasks.values() for p in prompts) + tokens)
    answerers = _peers(checkpoint, batch) if with_transformers else {}
    for candidate in chosen:
        model, name = candidate.load(), candidate.name
        answerers[name] = Answerer(model, FLOAT32 if with_transformers else None, {})
        answerers[f"{name}, {LOOKUP}"] = Answerer(model, name, {LOOKUP: Lookup})
        if with_always_wrong:
            wrong = partial(AlwaysWrong, checkpoint.tokenizer.unk_token_id or 0)
            answerers[f"{name}, always wrong"] = Answerer(model, name, {"wrong": wrong})

    rows: list[Row] = []
    for task, prompts in tasks.items():
        batches = [
            [prompts[(index * batch + row) % len(prompts)] for row in range(batch)]
            for index in range(rounds)
        ]
        answers = _take_turns(answerers, batches, tokens, f"Answering {task}", progress)
        rows += [{"task": task} | _row(name, answerers, answers, batches) for name in answerers]
    title = (
        f"Speculation on {checkpoint.name}, batch {batch}: median (lowest–highest) of {rounds} "
        f"rounds, answers of up to {tokens} tokens"
    )
    return Section("speculation", title, rows)


def _peers(checkpoint: Any, batch: int) -> dict[str, Answerer]:
    peers = {}
    for name, dtype in ((FLOAT32, torch.float32), (BFLOAT16, torch.bfloat16)):
        peers[name] = Answerer(model := checkpoint.load_plain(dtype))
        if batch == 1:
            peers[f"{name}, {LOOKUP}"] = Answerer(model, name, options=PEER_LOOKUP)
    return peers


def _take_turns(
    answerers: Mapping[str, Answerer],
    batches: Sequence[Prompts],
    tokens: int,
    label: str,
    progress: Progress,
) -> dict[str, list[Answers]]:
    answers: dict[str, list[Answers]] = {name: [] for name in answerers}

    def answer_next(name: str) -> None:
        if done := len(answers[name]):
            answers[name].append(answerers[name].answer(batches[done - 1], tokens))
        else:
            answers[name].append(answerers[name].answer(batches[0][:1], WARM_UP_TOKENS))

    timing.interleave(
        {n: partial(answer_next, n) for n in answerers}, len(batches), label, progress
    )
    return {name: own[1:] for name, own in answers.items()}


def _row(
    name: str,
    answerers: Mapping[str, Answerer],
    answers: Mapping[str, list[Answers]],
    batches: Sequence[Prompts],
) -> Row:
    seconds = {n: [answer.seconds_per_token for answer in own] for n, own in answers.items()}
    own, reference = answers[name], answerers[name].reference
    row: Row = {
        "engine": name,
        "tokens_per_second": timing.spread([1 / s for s in seconds[name]]),
        "tokens_per_pass": sum(max(map(len, a.rows)) for a in own) / sum(a.passes for a in own),
    }
    rivals = {
        "over_own_plain": [reference] if reference and name.startswith(reference) else [],
        "over_transformers": [FLOAT32, BFLOAT16],
        "over_their_lookup": [f"{FLOAT32}, {LOOKUP}", f"{BFLOAT16}, {LOOKUP}"],
    }
    for column, names in rivals.items():
        if present := {n: seconds[n] for n in names if n in seconds}:
            row[column] = timing.ratio(timing.fastest(present, ""), seconds[name])
    if reference:
        row["output"] = compare(reference, answerers[reference], batches, answers[reference], own)
    return row


def compare(
    name: str,
    reference: Answerer,
    batches: Sequence[Prompts],
    expected: Sequence[Answers],
    actual: Sequence[Answers],
) -> str:
    """A gap near the arithmetic's rounding error is a tie that fell the other way, and no fault."""
    prompts = [prompt for prompts in batches for prompt in prompts]
    wanted, found = ([row for a in answers for row in a.rows] for answers in (expected, actual))
    for number, (prompt, *pair) in enumerate(zip(prompts, wanted, found, strict=True), 1):
        for position, (token, rival) in enumerate(zip(*pair, strict=False), 1):
            if token != rival:
                gap = reference.logit_gap(prompt, pair[0][:position], rival)
                return f"leaves {name} in answer {number} at token {position}; logit gap {gap:.1e}"
    return f"identical to {name}" if wanted == found else f"differs from {name} in length"
