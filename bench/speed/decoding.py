"""Decoding speed and peak memory on a CPU, against plain transformers and, if asked, llama.cpp."""

import multiprocessing
import re
import resource
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from accel.errors import AccelError
from accel.io.checkpoint import Checkpoint
from accel.utils.progress import Progress
from bench.core import passages, timing
from bench.core.candidates import (
    BFLOAT16,
    FLOAT32,
    Candidate,
    check_length,
    load_peer,
    peer_loaders,
    rrq_bits,
)
from bench.core.results import Row, Section
from bench.core.tracking import tracked
from bench.engines import llama_cpp
from bench.engines.decoding import Generating

EXACT = "accel exact"
PEAK_NEW_TOKENS = 32

Engine = Generating | llama_cpp.LlamaCpp


def decoding(
    chosen: Sequence[Candidate],
    text: tuple[str, str],
    contexts: Sequence[int],
    batch: int,
    tokens: int,
    rounds: int,
    with_llama_cpp: bool,
    progress: Progress,
) -> Section:
    """`text` is a name and the text that the prompts are cut from."""
    checkpoint, written = chosen[0].checkpoint, 1 + tokens * (rounds + 1)
    check_length(checkpoint, max(contexts) + written)
    if with_llama_cpp and batch > 1:
        raise AccelError("--llama-cpp is measured at batch 1 only")
    has_rrq = any(rrq_bits(candidate.source) for candidate in chosen)
    kind = llama_cpp.Q8_0 if has_rrq else llama_cpp.F16
    rows: list[Row] = []
    for context in contexts:
        ids = torch.tensor(passages.cut(checkpoint.require_tokenizer(), *text, batch, context))
        with llama_cpp.engine_maker(checkpoint, kind) if with_llama_cpp else nullcontext() as peer:
            makers: dict[str, Callable[[], Engine]] = {
                candidate.name: partial(_started, candidate.load, ids) for candidate in chosen
            }
            if peer:
                start = partial(peer.engine, ids=ids[0].tolist(), capacity=context + written)
                for setting in llama_cpp.CACHE_SETTINGS:
                    makers[f"llama.cpp {kind}, {setting}"] = partial(start, setting)
            label = f"Reading {context:,} tokens"
            progress(label, 0, len(makers) + 1)
            plain = Generating(load_peer(checkpoint, torch.float32), ids)
            engines: dict[str, Engine] = {
                FLOAT32: plain,
                BFLOAT16: plain.continued_by(load_peer(checkpoint, torch.bfloat16)),
            }
            for done, (name, make) in enumerate(makers.items(), 2):
                engines[name] = make()
                progress(label, done, len(makers) + 1)
            compared = compare_engines(engines, batch, tokens, rounds, progress)
            rows += [{"context": context} | row for row in compared]
    return Section("decoding", title_of(checkpoint, batch, tokens, rounds), rows)


def title_of(checkpoint: Checkpoint, batch: int, tokens: int, rounds: int) -> str:
    return (
        f"Decoding {checkpoint.name}, batch {batch}: "
        f"median (lowest–highest) of {rounds} rounds of {tokens} tokens"
    )


def compare_engines(
    engines: Mapping[str, Engine], batch: int, tokens: int, rounds: int, progress: Progress
) -> list[Row]:
    steps = {name: partial(engine.decode, tokens) for name, engine in engines.items()}
    seconds = timing.interleave(steps, rounds, "Decoding", progress)
    return [
        row | {"kv_bytes": engine.kv_bytes(), "prompt_seconds": engine.prompt_seconds}
        for row, engine in zip(speed_rows(seconds, batch * tokens), engines.values(), strict=True)
    ]


def speed_rows(seconds: Mapping[str, list[float]], tokens: int) -> list[Row]:
    """From the time that each engine took for `tokens`, in each round."""
    is_packed = any(name.startswith(f"{EXACT} ") for name in seconds)
    rows = []
    for name, times in seconds.items():
        row: Row = {"engine": name}
        row["tokens_per_second"] = timing.spread([tokens / s for s in times])
        for peer in ("transformers", "llama.cpp"):
            if any(other.startswith(peer) for other in seconds):
                best = timing.fastest(seconds, peer)
                row[f"over_best_{peer.replace('.', '_')}"] = timing.ratio(best, times)
        if is_packed and EXACT in seconds:
            row["over_16_bit_accel"] = timing.ratio(seconds[EXACT], times)
        rows.append(row)
    return rows


def memory_peaks(
    chosen: Sequence[Candidate], text: tuple[str, str], context: int, batch: int, progress: Progress
) -> Section:
    checkpoint = chosen[0].checkpoint
    ids = passages.cut(checkpoint.require_tokenizer(), *text, batch, context)
    loaders = peer_loaders(chosen[0]) | {candidate.name: candidate.load for candidate in chosen}
    rows: list[Row] = []
    for name, load in tracked(loaders.items(), "Peak memory", progress):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peak = process.submit(_peak_bytes, load, ids).result()
        rows.append({"engine": name, "peak_bytes": peak})
    title = (
        f"Peak resident memory of a new process that loads, reads {context:,} tokens "
        f"and writes {PEAK_NEW_TOKENS}"
    )
    return Section("peak_memory", title, rows)


def _started(load: Callable[[], Any], ids: torch.Tensor) -> Generating:
    return Generating(load(), ids)


def _peak_bytes(load: Callable[[], Any], ids: list[list[int]]) -> int:
    _started(load, torch.tensor(ids)).decode(PEAK_NEW_TOKENS - 1)
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage would include the parent's size at the time of the fork.
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
