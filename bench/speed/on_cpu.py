"""What `speed` measures by context length on a CPU, with each engine's KL and size beside it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from accel.utils.progress import Progress
from bench.core import disk_cache, passages
from bench.core.candidates import Candidate, check_length
from bench.core.results import Row, Section
from bench.core.sizes import weight_sizes
from bench.engines.llama_cpp.files import GgufFile
from bench.engines.llama_cpp.peers import Peers, Request
from bench.engines.scoring import Scorer, cases_of
from bench.speed import passes
from bench.speed.decoding import decoding
from bench.speed.lineup import Lineup

# The defaults beside llama.cpp.
PROMPT_TOKENS, PASSAGES = 512, 2
# As in `quality`, so that the two give the same KL.
HISTORY, SCORED = 512, 256


class Plan(NamedTuple):
    """`accel-bench speed --help` explains each field. None asks for the default."""

    contexts: Sequence[int]
    batch: int
    new_tokens: int
    rounds: int
    prompt_tokens: int | None
    pass_tokens: Sequence[int]
    passages: int | None
    with_transformers: bool


def measure(
    chosen: Sequence[Candidate],
    texts: Mapping[str, str],
    plan: Plan,
    request: Request,
    cache_dir: Path | None,
    progress: Progress,
) -> list[Section]:
    checkpoint, text, shortest = chosen[0].checkpoint, passages.joined(texts), min(plan.contexts)
    room, prompt, count = checkpoint.model_spec.context, plan.prompt_tokens, plan.passages
    prompt = min(PROMPT_TOKENS, room - 1) * bool(request) if prompt is None else prompt
    count = PASSAGES * bool(request) if count is None else count
    check_length(checkpoint, max(plan.contexts) + 1 + plan.new_tokens * (plan.rounds + 1))
    widest = shortest + max(plan.pass_tokens, default=0)
    check_length(checkpoint, max(prompt + 1, widest))
    # A text that is too short is refused before any file is made.
    passages.cut(checkpoint.require_tokenizer(), *text, 1, max(prompt, widest, *plan.contexts))
    history, scored = min(HISTORY, room // 2), min(SCORED, room // 2)
    cases = cases_of(chosen[0], texts, count, history, scored) if count else []

    with disk_cache.opened(cache_dir, checkpoint) as cache:
        peers = Peers(request, chosen, texts.items(), cache, progress) if request else None
        # Making the files and the reference takes much memory, so they come before any model.
        files = [peers.section()] if peers else []
        scorer = Scorer(chosen[0], cases, cache, progress) if cases else None

        def of_file(file: GgufFile) -> Row:
            kl = {"kl": mean(s.kl for s in scorer.of_llama_cpp(file))} if scorer else {}
            return kl | file.sizes()

        cells = peers.cells(of_file) if peers else {}
        models = {candidate.name: candidate.load() for candidate in chosen}
        for candidate, (name, model) in zip(chosen, models.items(), strict=True):
            cells[name] = {"kl": mean(s.kl for s in scorer.of_accel(name, model))} if scorer else {}
            if peers or any(other.source.packing for other in chosen):
                cells[name] |= weight_sizes(model, candidate)

        engines = (models, peers, plan.with_transformers, cells)
        lineup = Lineup(checkpoint, *engines, text, plan.rounds, progress)
        sections = [decoding(lineup, plan.contexts, plan.batch, plan.new_tokens)]
        if prompt:
            sections.append(passes.prefill(lineup, prompt))
        if plan.pass_tokens:
            sections.append(passes.passes(lineup, shortest, plan.pass_tokens))
        if peers:
            title = "The peers' settings, of which the fastest is used"
            sections += [Section("peer_settings", title, peers.trials), *files]
    return sections
