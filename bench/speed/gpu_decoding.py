"""Decoding speed and peak memory on a GPU, against transformers with and without CUDA graphs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from accel.utils.progress import Progress
from bench.core import devices, passages, timing
from bench.core.candidates import Candidate, check_length, peer_loaders
from bench.core.results import Row, Section
from bench.core.tracking import tracked
from bench.engines import alone, static_cache
from bench.engines.decoding import Generating
from bench.speed.decoding import PEAK_NEW_TOKENS, speed_rows, title_of

T = TypeVar("T")
Start = Callable[[], Generating]


def decoding(
    chosen: Sequence[Candidate],
    text: tuple[str, str],
    contexts: Sequence[int],
    batch: int,
    tokens: int,
    rounds: int,
    progress: Progress,
) -> Section:
    checkpoint, device = chosen[0].checkpoint, chosen[0].device
    check_length(checkpoint, alone.room_for(max(contexts), tokens, rounds))

    def measured(start: Start) -> tuple[alone.Measured, float | None]:
        engine = alone.warmed_up(start, device)
        return alone.measure(engine, tokens, rounds), engine.prompt_seconds

    rows: list[Row] = []
    for context in contexts:
        ids = passages.cut(checkpoint.require_tokenizer(), *text, batch, context)
        room, label = alone.room_for(context, tokens, rounds), f"Decoding at {context:,} tokens"
        found = _each_alone(chosen, ids, room, measured, label, progress)
        seconds = {name: result.seconds for name, (result, _) in found.items()}
        for row, (name, (result, prompt)) in zip(
            speed_rows(seconds, batch), found.items(), strict=True
        ):
            if name.endswith(static_cache.SUFFIX):
                static_cache.warn_unless_in_graphs(name, result.in_graphs)
            row |= _over_static_cache(seconds, name) | {"in_graphs": result.in_graphs}
            costs = {"kv_bytes": result.kv_bytes, "prompt_seconds": prompt}
            rows.append({"context": context} | row | costs)
    return Section("decoding", title_of(checkpoint, batch, tokens, rounds), rows)


def memory_peaks(
    chosen: Sequence[Candidate], text: tuple[str, str], context: int, batch: int, progress: Progress
) -> Section:
    device = chosen[0].device
    ids = passages.cut(chosen[0].checkpoint.require_tokenizer(), *text, batch, context)

    def peaks(start: Start) -> Row:
        start().decode(PEAK_NEW_TOKENS - 1)
        return {
            "peak_bytes": torch.cuda.max_memory_allocated(device),
            "reserved_bytes": torch.cuda.max_memory_reserved(device),
        }

    found = _each_alone(chosen, ids, context + PEAK_NEW_TOKENS, peaks, "Peak memory", progress)
    title = (
        f"Peak GPU memory of an engine that loads, reads {context:,} tokens "
        f"and writes {PEAK_NEW_TOKENS}"
    )
    return Section("peak_memory", title, [{"engine": name} | row for name, row in found.items()])


def _each_alone(
    chosen: Sequence[Candidate],
    prompts: list[list[int]],
    room: int,
    run: Callable[[Start], T],
    label: str,
    progress: Progress,
) -> dict[str, T]:
    """What `run` gives for each engine, on an empty card. A peer that fails is left out."""
    device = chosen[0].device
    ids, [(peer, load_peer)] = torch.tensor(prompts, device=device), peer_loaders(chosen[0]).items()
    engines: dict[str, tuple[Callable[[], Any], Callable[..., Generating]]] = {
        peer: (load_peer, alone.peer),
        peer + static_cache.SUFFIX: (load_peer, partial(alone.peer, room=room)),
        **{candidate.name: (candidate.load, Generating) for candidate in chosen},
    }

    def result_of(name: str) -> T:
        load, start = engines[name]
        # torch.compile keeps its graphs' memory, and would stop compiling after a few shapes.
        torch.compiler.reset()
        devices.free_memory(device)
        torch.cuda.reset_peak_memory_stats(device)
        return run(partial(start, load(), ids))

    found = {}
    for name in tracked(engines, label, progress):
        if not name.startswith(peer):
            found[name] = result_of(name)
        elif (result := static_cache.attempted(name, partial(result_of, name), device)) is not None:
            found[name] = result
    return found


def _over_static_cache(seconds: Mapping[str, list[float]], name: str) -> Row:
    static = next((other for other in seconds if other.endswith(static_cache.SUFFIX)), None)
    return {"over_static_cache": timing.ratio(seconds[static], seconds[name])} if static else {}
