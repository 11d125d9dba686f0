"""All engines answer the same request in each round, and are scored on one of accel's answers."""

import statistics
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from accel.utils.progress import Progress
from bench.core import timing
from bench.core.candidates import Candidate, check_length, load_reference
from bench.core.log_probs import Passage, mean_kl
from bench.core.results import Row, Section
from bench.core.sizes import weight_sizes
from bench.core.tracking import tracked
from bench.document import peers
from bench.document.readers import LlamaCppResuming, Reader, Resuming
from bench.document.requests import Requests
from bench.engines.answering import Answers, Prompts, eos_tokens, seconds_per_token
from bench.engines.llama_cpp.engine import Library
from bench.engines.llama_cpp.files import F16, GgufFile
from bench.engines.llama_cpp.peers import Peers
from bench.speed import acceptance, speculation

SHOWN_CHARACTERS = 100

LogProbs = Callable[[Passage], torch.Tensor]


def compare(
    chosen: Sequence[Candidate],
    asked: Requests,
    settings: speculation.Settings,
    llama: Peers | None,
    progress: Progress,
) -> list[Section]:
    checkpoint, tokens, rounds = chosen[0].checkpoint, settings.tokens, settings.rounds
    capacity = max(map(len, asked.prompts)) + tokens
    check_length(checkpoint, capacity)
    # Making llama.cpp's files takes much memory for a while, so it comes before any model.
    files = [llama.section()] if llama else []
    # transformers is compared by KL here, so it is not the reference for the output.
    answerers = speculation.accel_answerers(chosen, settings._replace(with_transformers=False))
    batches = speculation.batches_of(asked.prompts, 1, rounds)

    engines: dict[str, Resuming | LlamaCppResuming] = {}
    trials: list[Row] = []
    scored: dict[str, LogProbs] = {}
    float32: Reader | None = None
    with ExitStack() as cleanup:
        if llama:
            ends, library = eos_tokens(answerers[chosen[0].name].model), Library()
            cleanup.enter_context(library)
            found = peers.llama_cpp(llama, library, asked, capacity, ends, progress)
            engines, trials = dict(found), llama.trials
            scored |= {name: way.log_probs for name, way in found.items() if not way.drafts}
        if settings.with_transformers and chosen[0].device.type == "cuda":
            progress("Reading and compiling with transformers", 0, 1)
            engines |= peers.transformers_on_gpu(chosen[0], asked, tokens)
            progress("Reading and compiling with transformers", 1, 1)
        elif settings.with_transformers:
            progress("Reading with transformers", 0, 1)
            float32 = Reader.plain(load_reference(chosen[0]), asked.shared)
            progress("Reading with transformers", 1, 1)
            fastest, dtypes = peers.transformers(checkpoint, float32, asked, progress)
            engines, trials = {**fastest, **engines}, dtypes + trials
        readers = {
            candidate.name: Reader.accel(answerers[candidate.name].model, asked.shared)
            for candidate in tracked(chosen, "Reading with accel", progress)
        }
        for name, answerer in answerers.items():
            engines[name] = Resuming(readers[answerer.reference or name], answerer)
        answers = speculation.take_turns(engines, batches, tokens, "Answering", progress)

        rows = _speed_rows(engines, answers)
        if settings.with_transformers and not float32:
            # The peer makes room for the reference.
            engines.clear()
            torch.compiler.reset()
            float32 = Reader.plain(load_reference(chosen[0]), asked.shared)
        scored |= {name: reader.log_probs for name, reader in readers.items()}
        kl = _kl(float32, scored, batches, answers[chosen[0].name]) if float32 else {}

    for name, value in kl.items():
        rows[name]["kl"] = value
    for name, sizes in llama.cells(GgufFile.sizes).items() if llama else ():
        rows[name] |= sizes
    for candidate in chosen:
        reader, row = readers[candidate.name], rows[candidate.name]
        bfloat16 = checkpoint.model_spec.bfloat16_bytes(reader.length)
        row["saving_over_bfloat16"] = bfloat16 / reader.kv_bytes
        if llama or any(other.source.packing for other in chosen):
            row |= weight_sizes(reader.model, candidate)
    for name, answerer in answerers.items():
        if plain := answerer.reference:
            rows[name]["output"] = speculation.compare(
                "plain", answerers[plain], batches, answers[plain], answers[name]
            )
    title = (
        f"{checkpoint.name} after a document of {len(asked.shared):,} tokens: median "
        f"(lowest–highest) of {rounds} answers of up to {tokens} tokens"
    )
    shown = _shown(checkpoint.require_tokenizer(), asked, answers[chosen[0].name])
    sections = [
        Section("document", title, list(rows.values())),
        Section("answers", f"What {chosen[0].name} wrote", shown),
        Section("peer_settings", "The peers' settings, of which the fastest is used", trials),
        *files,
    ]
    return [section for section in sections if section.rows]


def _speed_rows(
    engines: Mapping[str, Resuming | LlamaCppResuming], answers: Mapping[str, list[Answers]]
) -> dict[str, Row]:
    seconds, rows = seconds_per_token(answers), {}
    for name, engine in engines.items():
        rows[name] = row = speculation.speed_row(name, answers[name], engine)
        if any(rival.startswith("transformers") for rival in engines):
            best = timing.fastest(seconds, "transformers")
            row["over_transformers"] = timing.ratio(best, seconds[name])
        if any(rival.startswith(Library.name) for rival in engines):
            best = timing.fastest(seconds, Library.name)
            row["over_best_llama_cpp"] = timing.ratio(best, seconds[name])
        if f16 := seconds.get(f"{Library.name} {F16}"):
            row["over_llama_cpp_f16"] = timing.ratio(f16, seconds[name])
        row |= engine.costs()
    return rows


def _kl(
    float32: Reader,
    scored: Mapping[str, LogProbs],
    batches: Sequence[Prompts],
    answers: Sequence[Answers],
) -> dict[str, float]:
    """Each engine's mean over every token of the same `answers`."""
    values, lengths = {name: list[float]() for name in scored}, []
    for [prompt], answer in zip(batches, answers, strict=True):
        passage = Passage(torch.tensor([*prompt, *answer.rows[0][:-1]]), len(prompt) - 1)
        expected = float32.log_probs(passage)
        for name, log_probs in scored.items():
            values[name].append(mean_kl(expected, log_probs(passage)))
        lengths.append(len(answer.rows[0]))
    return {name: statistics.fmean(own, lengths) for name, own in values.items()}


def _shown(tokenizer: Any, asked: Requests, answers: Sequence[Answers]) -> list[Row]:
    """Shows how the answers begin: speeds mean little if the model rambles or loops."""
    return [
        {
            "request": request,
            "tokens": len(answer.rows[0]),
            "repetition": acceptance.repetition([answer]),
            "beginning": textwrap.shorten(tokenizer.decode(answer.rows[0]), SHOWN_CHARACTERS),
        }
        for request, answer in zip(asked.texts, answers, strict=False)
    ]
