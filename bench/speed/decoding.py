"""Decoding speed and peak memory on a CPU, against plain transformers and, if asked, llama.cpp."""

import multiprocessing
import re
import resource
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from accel.io.checkpoint import Checkpoint
from accel.utils.progress import Progress
from bench.core import passages, timing
from bench.core.candidates import BFLOAT16, FLOAT32, Candidate, load_peer, peer_loaders
from bench.core.results import Row, Section
from bench.core.timing import Timed, Timer
from bench.core.tracking import tracked
from bench.engines.decoding import Generating
from bench.engines.llama_cpp.engine import Library
from bench.speed.lineup import Lineup

EXACT = "accel exact"
PEAK_NEW_TOKENS = 32
# How the names of each column's peers begin. Every llama-bench counts as llama.cpp.
PEERS = {"over_best_transformers": "transformers", "over_best_llama_cpp": "llama"}


def decoding(lineup: Lineup, contexts: Sequence[int], batch: int, tokens: int) -> Section:
    rows: list[Row] = []
    for context in contexts:
        ids, label = lineup.prompts(batch, context), f"Reading {context:,} tokens"
        engines: dict[str, Generating] = {}
        lineup.progress(label, 0, len(lineup.models) + 1)
        if lineup.with_transformers:
            engines[FLOAT32] = plain = Generating(load_peer(lineup.checkpoint, torch.float32), ids)
            engines[BFLOAT16] = plain.continued_by(load_peer(lineup.checkpoint, torch.bfloat16))
        for done, (name, model) in enumerate(lineup.models.items(), 2):
            engines[name] = Generating(model, ids)
            lineup.progress(label, done, len(lineup.models) + 1)
        with ExitStack() as stack:
            peers = {}
            if lineup.peers:
                library = stack.enter_context(Library())
                peers = lineup.peers.decoding(library, ids[0].tolist(), tokens, lineup.rounds)
            compared = compare_engines(
                engines, batch, tokens, lineup.rounds, lineup.progress, peers
            )
        rows += [{"context": context} | row for row in lineup.described(compared)]
    return Section("decoding", title_of(lineup.checkpoint, batch, tokens, lineup.rounds), rows)


def title_of(checkpoint: Checkpoint, batch: int, tokens: int, rounds: int) -> str:
    return (
        f"Decoding {checkpoint.name}, batch {batch}: "
        f"median (lowest–highest) of {rounds} rounds of {tokens} tokens"
    )


def compare_engines(
    engines: Mapping[str, Generating],
    batch: int,
    tokens: int,
    rounds: int,
    progress: Progress,
    peers: Mapping[str, Timed] | None = None,
) -> list[Row]:
    timers: dict[str, Timer] = {
        name: partial(timing.seconds_of, partial(engine.decode, tokens))
        for name, engine in engines.items()
    }
    timers |= {name: peer.timer for name, peer in (peers or {}).items()}
    seconds = timing.in_turns(timers, rounds, "Decoding", progress)
    cells = {name: peer.cells for name, peer in (peers or {}).items()}
    for name, engine in engines.items():
        cells[name] = {"kv_bytes": engine.kv_bytes(), "prompt_seconds": engine.prompt_seconds}
    return [row | cells[row["engine"]] for row in speed_rows(seconds, batch * tokens)]


def speed_rows(seconds: Mapping[str, list[float]], tokens: int) -> list[Row]:
    """From the time that each engine took for `tokens`, in each round."""
    is_packed = any(name.startswith(f"{EXACT} ") for name in seconds)
    rows = []
    for name, times in seconds.items():
        row: Row = {"engine": name}
        row["tokens_per_second"] = timing.spread([tokens / s for s in times])
        for column, prefix in PEERS.items():
            if any(other.startswith(prefix) for other in seconds):
                row[column] = timing.ratio(timing.fastest(seconds, prefix), times)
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


def _peak_bytes(load: Callable[[], Any], ids: list[list[int]]) -> int:
    Generating(load(), torch.tensor(ids)).decode(PEAK_NEW_TOKENS - 1)
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage would include the parent's size at the time of the fork.
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
