"""All engines answer the same request in each round, and accel's answers are scored."""

import statistics
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from accel.utils.progress import Progress
from bench.core import timing
from bench.core.candidates import Candidate, check_length, load_peer
from bench.core.log_probs import Passage, mean_kl
from bench.core.results import Row, Section
from bench.document import peers
from bench.document.readers import LlamaCppResuming, Reader, Resuming
from bench.document.requests import Requests
from bench.engines import llama_cpp
from bench.engines.answering import Answerer, Answers, Prompts, end_tokens
from bench.speed import acceptance, speculation

SHOWN_CHARACTERS = 100


class Settings(NamedTuple):
    """`tokens` is the longest answer."""

    draft: str | None
    tokens: int
    rounds: int
    with_transformers: bool
    with_llama_cpp: bool


def compare(
    chosen: Sequence[Candidate], asked: Requests, settings: Settings, progress: Progress
) -> list[Section]:
    checkpoint, (draft, tokens, rounds, *_) = chosen[0].checkpoint, settings
    capacity = max(map(len, asked.prompts)) + tokens
    check_length(checkpoint, capacity)
    if settings.with_llama_cpp:
        llama_cpp.check(checkpoint)
    answerers = speculation.own_answerers(chosen, speculation.Settings(draft, 1, tokens, rounds))
    batches = speculation.batches_of(asked.prompts, 1, rounds)

    ways: dict[str, Resuming | LlamaCppResuming] = {}
    trials: list[Row] = []
    with ExitStack() as cleanup:
        # Converting to GGUF takes much memory for a while, so it comes before the other caches.
        if settings.with_llama_cpp:
            ends = end_tokens(answerers[chosen[0].name].model)
            found, trials = peers.fastest_llama_cpp(
                checkpoint, asked, capacity, ends, cleanup, progress
            )
            ways |= found
        if settings.with_transformers:
            progress("Reading with transformers", 0, 1)
            wide = Reader.plain(load_peer(checkpoint, torch.float32), asked.shared)
            progress("Reading with transformers", 1, 1)
            fastest, dtypes = peers.transformers(checkpoint, wide, asked, progress)
            ways, trials = {**fastest, **ways}, dtypes + trials
        readers: dict[str, Reader] = {}
        for candidate in chosen:
            progress("Reading with accel", len(readers), len(chosen))
            readers[candidate.name] = Reader.own(answerers[candidate.name].model, asked.shared)
        progress("Reading with accel", len(readers), len(chosen))
        ways |= {n: Resuming(readers[own.reference or n], own) for n, own in answerers.items()}
        answers = speculation.take_turns(ways, batches, tokens, "Answering", progress)

    rows = {name: _speeds(name, answers) for name in ways}
    for name, way in ways.items():
        rows[name] |= way.costs()
    for name, reader in readers.items():
        bfloat16 = checkpoint.model_spec.bfloat16_bytes(reader.length)
        rows[name]["saving_over_bfloat16"] = bfloat16 / reader.kv_bytes
        if settings.with_transformers:
            rows[name]["kl"] = _kl(wide, reader, batches, answers[name])
    for name, output in _outputs(answerers, batches, answers).items():
        rows[name]["output"] = output
    title = (
        f"{checkpoint.name} after a document of {len(asked.shared):,} tokens: median "
        f"(lowest–highest) of {rounds} answers of up to {tokens} tokens"
    )
    shown = _shown(checkpoint.require_tokenizer(), asked, answers[chosen[0].name])
    sections = [
        Section("document", title, list(rows.values())),
        Section("answers", f"What {chosen[0].name} wrote", shown),
        Section("peer_settings", "The peers' settings, of which the fastest raced", trials),
    ]
    return [section for section in sections if section.rows]


def _speeds(name: str, answers: Mapping[str, list[Answers]]) -> Row:
    seconds = {n: [answer.seconds_per_token for answer in own] for n, own in answers.items()}
    own = answers[name]
    row: Row = {
        "engine": name,
        "tokens_per_second": timing.spread([1 / s for s in seconds[name]]),
        "tokens_per_pass": sum(len(a.rows[0]) for a in own) / sum(a.passes for a in own),
    }
    for rival in seconds:
        if rival.startswith("transformers"):
            row["over_transformers"] = timing.ratio(seconds[rival], seconds[name])
        elif rival == peers.LLAMA_CPP:
            row["over_llama_cpp_f16"] = timing.ratio(seconds[rival], seconds[name])
    return row


def _outputs(
    answerers: Mapping[str, Answerer],
    batches: Sequence[Prompts],
    answers: Mapping[str, list[Answers]],
) -> dict[str, str]:
    return {
        name: speculation.compare("plain", answerers[plain], batches, answers[plain], answers[name])
        for name, own in answerers.items()
        if (plain := own.reference)
    }


def _kl(wide: Reader, own: Reader, batches: Sequence[Prompts], answers: Sequence[Answers]) -> float:
    """Over every token of accel's answers."""
    values, lengths = [], []
    for [prompt], answer in zip(batches, answers, strict=True):
        passage = Passage(torch.tensor([*prompt, *answer.rows[0][:-1]]), len(prompt) - 1)
        values.append(mean_kl(wide.log_probs(passage), own.log_probs(passage)))
        lengths.append(len(answer.rows[0]))
    return statistics.fmean(values, lengths)


def _shown(tokenizer: Any, asked: Requests, answers: Sequence[Answers]) -> list[Row]:
    """A model that rambles or repeats itself gives speeds that say little, so this shows it."""
    return [
        {
            "request": request,
            "tokens": len(answer.rows[0]),
            "repetition": acceptance.repetition([answer]),
            "beginning": textwrap.shorten(tokenizer.decode(answer.rows[0]), SHOWN_CHARACTERS),
        }
        for request, answer in zip(asked.texts, answers, strict=False)
    ]
