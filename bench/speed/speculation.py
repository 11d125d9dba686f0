"""What speculation gains on each task, and whether it changed the output."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from accel.compression.stages.draft import DraftPart
from accel.compression.stages.early_exit import ExitPart
from accel.config.draft import LOOKUP, NGRAM, PREFIX_DRAFTS, TIDE
from accel.config.model import Settings as LoadSettings
from accel.hf.drafting import self_source, sources_for
from accel.hf.loading import model_source
from accel.hf.self_drafts.finding import SelfDrafts, find_self_drafts
from accel.io.bundle import Bundle
from accel.io.checkpoint import Checkpoint
from accel.io.drafter_files import DrafterFiles
from accel.resolve import locate_draft_model
from accel.runtime.draft_sources import DRAFTER, find_drafter
from accel.utils.progress import Progress
from bench.core import timing
from bench.core.candidates import Candidate, check_length, peer_loaders, rrq_bits
from bench.core.results import Row, Section
from bench.engines import answering, static_cache
from bench.engines.answering import AlwaysWrong, Answerer, Answering, Answers, Prompts
from bench.engines.llama_cpp.engine import Library
from bench.engines.llama_cpp.peers import Request
from bench.engines.static_cache import StaticAnswerer
from bench.speed import acceptance, diagnosis, llama_drafts

# What transformers' documentation suggests.
PEER_LOOKUP = {"prompt_lookup_num_tokens": 10}
WARM_UP_TOKENS = 4


class Settings(NamedTuple):
    """`tokens` is the longest answer, and `whole_drafts` makes the controller ignore costs."""

    draft: str | None
    batch: int
    tokens: int
    rounds: int
    with_transformers: bool = False
    with_always_wrong: bool = False
    whole_drafts: bool = False
    most_drafts: int | None = None
    until_loop: bool = False


def speculation(
    chosen: Sequence[Candidate],
    tasks: Mapping[str, Prompts],
    settings: Settings,
    progress: Progress,
    llama_cpp: Request | None = None,
    cache_dir: Path | None = None,
) -> list[Section]:
    """Each round answers a task's next `batch` prompts, wrapping around if need be."""
    checkpoint = chosen[0].checkpoint
    longest = max(len(p) for prompts in tasks.values() for p in prompts) + settings.tokens
    check_length(checkpoint, longest)
    ours = accel_answerers(chosen, settings)
    if not llama_cpp:
        return _measure(chosen, tasks, settings, ours, {}, progress)
    first, ends = next(iter(tasks.values()))[0], answering.eos_tokens(ours[chosen[0].name].model)
    given = (llama_cpp, chosen, settings.draft, first, longest, ends, cache_dir, progress)
    with llama_drafts.answerers(*given) as theirs:
        return _measure(chosen, tasks, settings, ours, theirs, progress)


def _measure(
    chosen: Sequence[Candidate],
    tasks: Mapping[str, Prompts],
    settings: Settings,
    ours: dict[str, Answerer],
    theirs: Mapping[str, Answering],
    progress: Progress,
) -> list[Section]:
    checkpoint, files = chosen[0].checkpoint, _drafter(chosen, settings)
    batch, tokens, rounds = settings.batch, settings.tokens, settings.rounds
    peers = _peers(chosen[0], batch) if settings.with_transformers else {}
    rows: list[Row] = []
    causes: list[Row] = []
    everything: dict[tuple[str, str], list[Answers]] = {}
    for task, prompts in tasks.items():
        batches = batches_of(prompts, batch, rounds)
        answerers = peers | _static_peer(peers, batches, tokens) | ours
        lengths: int | list[int] = tokens
        if settings.until_loop:
            found = (ours[next(reversed(ours))].answer(prompts, tokens) for prompts in batches)
            lengths = [min(tokens, *map(acceptance.loop_start, own.rows)) for own in found]
        answers = take_turns(
            {**theirs, **answerers}, batches, lengths, f"Answering {task}", progress
        )
        rows += [{"task": task} | speed_row(name, answers[name], theirs[name]) for name in theirs]
        rows += [{"task": task} | _row(name, answerers, answers, batches) for name in answerers]
        everything |= {(task, name): answers[name] for name in answers}
        alone = f"{chosen[0].name}, {DRAFTER}"
        if files and diagnosis.is_suspect(files, acceptance.pooled(answers[alone])):
            cause = diagnosis.diagnose(files, checkpoint, answerers[alone].model, prompts)
            causes += [{"task": task} | cause] if cause else []
    title = (
        f"Speculation on {checkpoint.name}, batch {batch}: median (lowest–highest) of {rounds} "
        f"rounds, answers of up to {tokens} tokens"
    )
    title += " or a loop" * settings.until_loop + ", whole drafts" * settings.whole_drafts
    title += f", at most {settings.most_drafts} drafts" if settings.most_drafts else ""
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


def accel_answerers(chosen: Sequence[Candidate], settings: Settings) -> dict[str, Answerer]:
    """Each candidate without drafts, and with each draft source.

    Lookup alone is always timed beside a drafter: a model that repeats itself flatters both.
    """
    files, answerers = _drafter(chosen, settings), {}
    draft = locate_draft_model(settings.draft, chosen[0].source) or settings.draft
    for candidate in chosen:
        own = self_drafts_for(candidate.source, candidate.bundle, settings.draft)
        model, name = candidate.load(), candidate.name
        part = DraftPart.find(NGRAM, candidate.bundle, candidate.source)
        sources = sources_for(files, model, settings.draft, part.table)
        bits = PREFIX_DRAFTS.get(settings.draft or "")
        if (not bits or rrq_bits(candidate.source) > bits) and (
            source := model_source(candidate.source, draft, model.device, candidate.dtype)
        ):
            sources[DRAFTER] = source
        sources |= self_source(own, model) if own else {}
        variants = {key: {key: source} for key, source in sources.items()}
        if NGRAM in sources:
            variants[NGRAM] = {key: sources[key] for key in (LOOKUP, NGRAM)}
        if DRAFTER in sources:
            variants[f"{DRAFTER} and {NGRAM}"] = sources
        if settings.with_always_wrong:
            token = candidate.checkpoint.tokenizer.unk_token_id or 0
            variants["always wrong"] = {"wrong": partial(AlwaysWrong, token)}
        peer = next(iter(peer_loaders(candidate))) if settings.with_transformers else None
        answerers[name] = Answerer(model, peer, {})
        for label, variant in variants.items():
            answerer = Answerer(
                model, name, variant, {}, settings.whole_drafts, settings.most_drafts
            )
            answerers[f"{name}, {label}"] = answerer
    return answerers


def self_drafts_for(
    target: Checkpoint, bundle: Bundle | None, draft: str | None
) -> SelfDrafts | None:
    routers = ExitPart.find(None, bundle, target) if draft == TIDE else None
    return find_self_drafts(LoadSettings(draft=draft), target, routers)


def _drafter(chosen: Sequence[Candidate], settings: Settings) -> DrafterFiles | None:
    return find_drafter(settings.draft, max((c.source for c in chosen), key=rrq_bits))


def _peers(candidate: Candidate, batch: int) -> dict[str, Answerer]:
    peers = {}
    for name, load in peer_loaders(candidate).items():
        peers[name] = Answerer(model := load())
        if batch == 1:
            peers[f"{name}, {LOOKUP}"] = Answerer(model, name, options=PEER_LOOKUP)
    return peers


def _static_peer(
    peers: Mapping[str, Answerer], batches: Sequence[Prompts], tokens: int
) -> dict[str, Answerer]:
    """On a GPU, the first peer's model with a static cache that fits this task."""
    name = next(iter(peers), None)
    if name is None or peers[name].device.type != "cuda":
        return {}
    found = StaticAnswerer.tried(name + static_cache.SUFFIX, peers[name].model, batches, tokens)
    return {name + static_cache.SUFFIX: found} if found else {}


def take_turns(
    answerers: Mapping[str, Answering],
    batches: Sequence[Prompts],
    tokens: int | Sequence[int],
    label: str,
    progress: Progress,
) -> dict[str, list[Answers]]:
    """Every answerer answers each batch, in interleaved order and after a warm-up.

    On a GPU that is all the batches once, since any new shape is compiled or captured first.
    `tokens` is the longest answer, in all batches or in each.
    """
    jobs = list(
        zip(batches, [tokens] * len(batches) if isinstance(tokens, int) else tokens, strict=True)
    )
    answers: dict[str, list[Answers]] = {name: [] for name in answerers}

    def answer_next(name: str) -> None:
        answerer = answerers[name]
        if done := len(answers[name]):
            answers[name].append(answerer.answer(*jobs[done - 1]))
        elif answerer.device.type == "cuda":
            answers[name].append([answerer.answer(*job) for job in jobs][-1])
        else:
            answers[name].append(answerer.answer(batches[0][:1], WARM_UP_TOKENS))

    steps = {name: partial(answer_next, name) for name in answerers}
    timing.interleave(steps, len(batches), label, progress)
    return {name: rounds[1:] for name, rounds in answers.items()}


def speed_row(engine: str, rounds: Sequence[Answers], answerer: Answering) -> Row:
    tokens = sum(max(map(len, answers.rows)) for answers in rounds)
    row: Row = {
        "engine": engine,
        "tokens_per_second": timing.spread([1 / answers.seconds_per_token for answers in rounds]),
        "tokens_per_pass": tokens / sum(answers.passes for answers in rounds),
    }
    if answerer.device.type == "cuda":
        row["in_graphs"] = answering.in_graphs(rounds)
    if engine.endswith(static_cache.SUFFIX):
        static_cache.warn_unless_in_graphs(engine, row["in_graphs"])
    return row


def _row(
    name: str,
    answerers: Mapping[str, Answerer],
    answers: Mapping[str, list[Answers]],
    batches: Sequence[Prompts],
) -> Row:
    seconds, reference = answering.seconds_per_token(answers), answerers[name].reference
    row = speed_row(name, answers[name], answerers[name])
    peers = [other for other in answerers if other.startswith("transformers")]
    rivals = {
        "over_own_plain": [reference] if reference and name.startswith(reference) else [],
        "over_transformers": [peer for peer in peers if not peer.endswith(LOOKUP)],
        "over_their_lookup": [peer for peer in peers if peer.endswith(LOOKUP)],
        "over_best_llama_cpp": [peer for peer in answers if peer.startswith(Library.name)],
    }
    if reference and (lookup := f"{reference}, {LOOKUP}") in answerers and name != lookup:
        rivals["over_own_lookup"] = [lookup] if name.startswith(reference) else []
    for column, names in rivals.items():
        if present := {n: seconds[n] for n in names}:
            row[column] = timing.ratio(timing.fastest(present), seconds[name])
    if reference:
        expected = answers[reference]
        row["output"] = compare(reference, answerers[reference], batches, expected, answers[name])
    return row


def compare(
    name: str,
    reference: Answerer,
    batches: Sequence[Prompts],
    expected: Sequence[Answers],
    actual: Sequence[Answers],
) -> str:
    """Describes the first differing token. A logit gap near rounding error is a tie, not a bug."""
    prompts = [prompt for prompts in batches for prompt in prompts]
    wanted, found = ([row for a in answers for row in a.rows] for answers in (expected, actual))
    for number, (prompt, *pair) in enumerate(zip(prompts, wanted, found, strict=True), 1):
        for position, (token, rival) in enumerate(zip(*pair, strict=False), 1):
            if token != rival:
                gap = reference.logit_gap(prompt, pair[0][:position], rival)
                return f"leaves {name} in answer {number} at token {position}; logit gap {gap:.1e}"
    return f"identical to {name}" if wanted == found else f"differs from {name} in length"
