"""What speculation gains on each task, and whether it changed the output."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from accel.config.draft import LOOKUP, PREFIX_DRAFTS
from accel.hf.drafting import sources_for
from accel.hf.loading import prefix_source
from accel.io.checkpoint import Checkpoint
from accel.io.drafter_files import DrafterFiles
from accel.runtime.draft_sources import DRAFTER, find_drafter
from accel.utils.progress import Progress
from bench.core import timing
from bench.core.candidates import BFLOAT16, FLOAT32, Candidate, check_length, load_peer
from bench.core.results import Row, Section
from bench.engines.answering import AlwaysWrong, Answerer, Answering, Answers, Prompts
from bench.speed import acceptance, diagnosis

# What transformers' documentation suggests.
PEER_LOOKUP = {"prompt_lookup_num_tokens": 10}
WARM_UP_TOKENS = 4


class Settings(NamedTuple):
    """`tokens` is the longest answer, and `whole_drafts` has the controller ignore all costs."""

    draft: str | None
    batch: int
    tokens: int
    rounds: int
    with_transformers: bool = False
    with_always_wrong: bool = False
    whole_drafts: bool = False


def speculation(
    chosen: Sequence[Candidate],
    tasks: Mapping[str, Prompts],
    settings: Settings,
    progress: Progress,
) -> list[Section]:
    """Each round answers a task's next `batch` prompts, going round them if need be."""
    checkpoint, (_, batch, tokens, rounds, *_) = chosen[0].checkpoint, settings
    check_length(checkpoint, max(len(p) for prompts in tasks.values() for p in prompts) + tokens)
    files = _drafter(chosen, settings)
    answerers = _peers(checkpoint, batch) if settings.with_transformers else {}
    answerers |= own_answerers(chosen, settings)

    rows: list[Row] = []
    causes: list[Row] = []
    everything: dict[tuple[str, str], list[Answers]] = {}
    for task, prompts in tasks.items():
        batches = batches_of(prompts, batch, rounds)
        answers = take_turns(answerers, batches, tokens, f"Answering {task}", progress)
        rows += [{"task": task} | _row(name, answerers, answers, batches) for name in answerers]
        everything |= {(task, name): own for name, own in answers.items()}
        alone = f"{chosen[0].name}, {DRAFTER}"
        if files and diagnosis.is_suspect(files, acceptance.pooled(answers[alone])):
            found = diagnosis.diagnose(files, checkpoint, answerers[alone].model, prompts)
            causes += [{"task": task} | found] if found else []
    title = (
        f"Speculation on {checkpoint.name}, batch {batch}: median (lowest–highest) of {rounds} "
        f"rounds, answers of up to {tokens} tokens" + ", whole drafts" * settings.whole_drafts
    )
    sections = [
        Section("speculation", title, rows),
        *acceptance.sections(everything),
        Section("diagnosis", "Why the drafter is seldom accepted", causes),
    ]
    return [section for section in sections if section.rows]


def batches_of(prompts: Prompts, batch: int, count: int) -> list[Prompts]:
    return [
        [prompts[(index * batch + row) % len(prompts)] for row in range(batch)]
        for index in range(count)
    ]


def own_answerers(chosen: Sequence[Candidate], settings: Settings) -> dict[str, Answerer]:
    """Each candidate under its name, and with each way to draft."""
    files = _drafter(chosen, settings)
    return {name: way for own in chosen for name, way in _own(own, files, settings).items()}


def _drafter(chosen: Sequence[Candidate], settings: Settings) -> DrafterFiles | None:
    return find_drafter(settings.draft, max((own.source for own in chosen), key=_weight_bits))


def _own(
    candidate: Candidate, files: DrafterFiles | None, settings: Settings
) -> dict[str, Answerer]:
    """Lookup alone always stands beside a drafter: a model that repeats itself flatters both."""
    model, name = candidate.load(), candidate.name
    both = sources_for(files, model, settings.draft)
    if _weight_bits(candidate.source) > PREFIX_DRAFTS.get(settings.draft or "", 8):
        both |= prefix_source(candidate.source, settings.draft, "cpu", None)
    ways = {key: {key: source} for key, source in both.items()}
    if DRAFTER in both:
        ways[f"{DRAFTER} and {LOOKUP}"] = both
    if settings.with_always_wrong:
        token = candidate.checkpoint.tokenizer.unk_token_id or 0
        ways["always wrong"] = {"wrong": partial(AlwaysWrong, token)}
    plain = Answerer(model, FLOAT32 if settings.with_transformers else None, {})
    return {name: plain} | {
        f"{name}, {way}": Answerer(model, name, own, ignores_cost=settings.whole_drafts)
        for way, own in ways.items()
    }


def _weight_bits(source: Checkpoint) -> int:
    return (source.packing.weight_bits or 0) if source.packing else 0


def _peers(checkpoint: Any, batch: int) -> dict[str, Answerer]:
    peers = {}
    for name, dtype in ((FLOAT32, torch.float32), (BFLOAT16, torch.bfloat16)):
        peers[name] = Answerer(model := load_peer(checkpoint, dtype))
        if batch == 1:
            peers[f"{name}, {LOOKUP}"] = Answerer(model, name, options=PEER_LOOKUP)
    return peers


def take_turns(
    answerers: Mapping[str, Answering],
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
