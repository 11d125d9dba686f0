"""Several drafters for one model, side by side on the same prompts."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from accel.compression.stages.draft import DraftPart
from accel.config.draft import LOOKUP, NGRAM
from accel.errors import AccelError
from accel.hf.answers import answer
from accel.hf.drafting import scorer_for, self_scorer, self_source, sources_for
from accel.hf.generation import with_plain_generation
from accel.hf.loading import load_exact
from accel.hf.self_drafts.finding import SelfDrafts
from accel.io.bundle import Bundle
from accel.io.checkpoint import Checkpoint
from accel.io.drafter_files import DrafterFiles
from accel.runtime.draft_sources import DRAFTER, find_drafter
from accel.utils.progress import Progress
from bench.core import timing
from bench.core.candidates import check_length
from bench.core.results import Row, Section
from bench.core.tasks import round_robin
from bench.engines.answering import Answerer, Answers, Prompts, seconds_per_token
from bench.speed import acceptance
from bench.speed.speculation import batches_of, compare, self_drafts_for, take_turns
from drafters.base import Source
from drafters.train.examples import Example
from drafters.train.metrics import draft_metrics

PLAIN = "plain"
BATCH = 32
COST_TOKENS, COST_DRAFTS = 32, 4
TREE_DRAFTS = 15
GREEDY: dict[str, Any] = {}
SAMPLED = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}

Found = DrafterFiles | SelfDrafts


class Settings(NamedTuple):
    """Acceptance is counted on `answers` prompts, and the first `rounds` are timed one by one."""

    answers: int
    rounds: int
    tokens: int


def comparison(
    target: Checkpoint,
    bundle: Bundle | None,
    drafts: Sequence[str],
    tasks: Mapping[str, Prompts],
    settings: Settings,
    device: torch.device,
    progress: Progress,
) -> list[Section]:
    drafters = _named(drafts, target, bundle)
    prompts = round_robin(tasks)
    counted, timed = prompts[: settings.answers], batches_of(prompts, 1, settings.rounds)
    used = max(settings.answers, settings.rounds)
    check_length(target, max(map(len, prompts[:used])) + settings.tokens)
    model = with_plain_generation(load_exact(target, device, None), target.tokenizer)
    table = DraftPart.find(NGRAM, bundle, target).table
    alone = {name: sources_for(None, model, name, table) for name in (LOOKUP, NGRAM)}
    both = {
        name: alone[NGRAM] | self_source(found, model)
        if isinstance(found, SelfDrafts)
        else sources_for(found, model, NGRAM, table)
        for name, found in drafters.items()
    }
    both = {name: sources for name, sources in both.items() if DRAFTER in sources}
    alone |= {name: {DRAFTER: sources[DRAFTER]} for name, sources in both.items()}

    variants: dict[str, dict[str, Source]] = {PLAIN: {}, **alone}
    variants |= {f"{name} and {NGRAM}": sources for name, sources in both.items()}
    answerers = {name: Answerer(model, PLAIN, sources) for name, sources in variants.items()}
    answers = take_turns(answerers, timed, settings.tokens, "Timing", progress)
    costs = _ms_per_draft(model, alone, timed, min(settings.tokens, COST_TOKENS), progress)
    seconds = seconds_per_token(answers)
    rows: list[Row] = []
    for name, sources in alone.items():
        row: Row = {"drafts": name}
        for column, options in (("tokens_per_pass", GREEDY), ("at_temperature_1", SAMPLED)):
            row[column] = _tokens_per_pass(model, sources, counted, settings.tokens, options)
        row["ms_per_draft"] = costs[name]
        row["drafting_ms"] = _drafting_ms(answers[name])
        row["over_plain"] = timing.ratio(seconds[PLAIN], seconds[name])
        if name in both:
            row["with_ngram"] = timing.ratio(seconds[PLAIN], seconds[f"{name} and {NGRAM}"])
            row["gain_over_ngram"] = timing.ratio(seconds[NGRAM], seconds[f"{name} and {NGRAM}"])
        row["output"] = compare(PLAIN, answerers[PLAIN], timed, answers[PLAIN], answers[name])
        rows.append(row)
        progress("Counting accepted drafts", len(rows), len(alone))
    title = (
        f"Drafters for {target.name}: trees of {TREE_DRAFTS} drafts on {len(counted)} answers of "
        f"up to {settings.tokens} tokens; speeds are the median (lowest–highest) of {len(timed)}"
    )
    slots = _slots(model, drafters, counted, settings.tokens)
    sections = [
        Section("drafters", title, rows),
        Section("slots", "Greedy drafts: each slot is right, if the earlier ones are", slots),
    ]
    return [section for section in sections if section.rows]


def _named(drafts: Sequence[str], target: Checkpoint, bundle: Bundle | None) -> dict[str, Found]:
    """Keyed by the last part of each path, unless that is ambiguous."""
    names = [Path(draft).name for draft in drafts]
    is_clear = len({*names, PLAIN, LOOKUP, NGRAM}) == len(names) + 3
    found = {}
    for name, draft in zip(names if is_clear else drafts, drafts, strict=True):
        if not (own := find_drafter(draft, target) or self_drafts_for(target, bundle, draft)):
            raise AccelError(f"{draft!r} gives no block drafter or own drafts for {target.name}")
        found[name] = own
    return found


def _ms_per_draft(
    model: Any,
    sources: Mapping[str, dict[str, Source]],
    batches: Sequence[Prompts],
    tokens: int,
    progress: Progress,
) -> dict[str, float]:
    """Forces a draft in every pass: the controller would pause a poor drafter and hide its cost."""
    answerers = {
        name: Answerer(model, None, sources[name], {}, True, COST_DRAFTS) for name in sources
    }
    answers = take_turns(answerers, batches, tokens, "Timing drafts", progress)
    return {name: _drafting_ms(answers[name]) for name in sources}


def _drafting_ms(answers: Sequence[Answers]) -> float:
    stats = acceptance.pooled(answers)
    return 1e3 * stats.draft_seconds / max(1, stats.rounds)


def _tokens_per_pass(
    model: Any, sources: dict[str, Source], prompts: Prompts, tokens: int, options: dict[str, Any]
) -> float:
    """One seed gives all drafters the same sampled answers."""
    answerer = Answerer(model, None, sources, options, True, TREE_DRAFTS)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        batches = (prompts[at : at + BATCH] for at in range(0, len(prompts), BATCH))
        stats = acceptance.pooled([answerer.answer(batch, tokens) for batch in batches])
    return stats.tokens / stats.rounds if stats.rounds else 1.0


def _slots(model: Any, drafters: Mapping[str, Found], prompts: Prompts, tokens: int) -> list[Row]:
    examples: dict[tuple[int, ...], list[Example]] = {}
    rows: list[Row] = []
    for name, files in drafters.items():
        if isinstance(files, SelfDrafts) and not files.files:
            continue
        if isinstance(files, SelfDrafts):
            layers, scorer = files.layer_ids, self_scorer(files, model)
        else:
            layers, scorer = files.shape.layer_ids, scorer_for(files, model)
        if layers not in examples:
            batches = (prompts[at : at + BATCH] for at in range(0, len(prompts), BATCH))
            examples[layers] = [e for ids in batches for e in answer(model, ids, layers, tokens)]
        found = draft_metrics(scorer, examples[layers])
        row: Row = {"drafts": name}
        row |= {f"slot_{n}": x for n, x in enumerate(found.slots[: acceptance.SLOTS_SHOWN], 1)}
        row["last_over_first"] = found.last_over_first
        if found.harmful_edits is not None:
            row |= {"harmful_edits": found.harmful_edits, "helpful_edits": found.helpful_edits}
        if found.gates:
            row["gate"] = sum(found.gates) / len(found.gates)
        rows.append(row)
    return rows
