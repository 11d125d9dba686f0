"""Decoding speed and peak memory against plain transformers and, if asked, llama.cpp."""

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
from accel.utils.progress import Progress
from bench.core import passages, timing
from bench.core.candidates import BFLOAT16, FLOAT32, Candidate, check_length, load_peer
from bench.core.results import Row, Section
from bench.engines import llama_cpp
from bench.engines.decoding import Engine, Generating

EXACT = "accel exact"
PEAK_NEW_TOKENS = 32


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
    has_rrq = any(own.source.packing and own.source.packing.weight_bits for own in chosen)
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
            rows += [
                {"context": context} | row
                for row in compare_engines(engines, batch, tokens, rounds, progress)
            ]
    title = (
        f"Decoding {checkpoint.name}, batch {batch}: "
        f"median (lowest–highest) of {rounds} rounds of {tokens} tokens"
    )
    return Section("decoding", title, rows)


def compare_engines(
    engines: Mapping[str, Engine], batch: int, tokens: int, rounds: int, progress: Progress
) -> list[Row]:
    steps = {name: partial(engine.decode, tokens) for name, engine in engines.items()}
    seconds = timing.interleave(steps, rounds, "Decoding", progress)
    peers = [
        peer
        for peer in ("transformers", "llama.cpp")
        if any(name.startswith(peer) for name in engines)
    ]
    is_packed = any(name.startswith(f"{EXACT} ") for name in engines)
    dense = seconds.get(EXACT) if is_packed else None
    return [
        {
            "engine": name,
            "tokens_per_second": timing.spread([batch * tokens / s for s in seconds[name]]),
            **{
                f"over_best_{peer.replace('.', '_')}": timing.ratio(
                    timing.fastest(seconds, peer), seconds[name]
                )
                for peer in peers
            },
            **({"over_16_bit_accel": timing.ratio(dense, seconds[name])} if dense else {}),
            "kv_bytes": engine.kv_bytes(),
            "prompt_seconds": engine.prompt_seconds,
        }
        for name, engine in engines.items()
    ]


def peak_memory(
    chosen: Sequence[Candidate], text: tuple[str, str], context: int, batch: int, progress: Progress
) -> Section:
    checkpoint = chosen[0].checkpoint
    ids = passages.cut(checkpoint.require_tokenizer(), *text, batch, context)
    loaders: dict[str, Callable[[], Any]] = {
        FLOAT32: partial(load_peer, checkpoint, torch.float32),
        BFLOAT16: partial(load_peer, checkpoint, torch.bfloat16),
        **{candidate.name: candidate.load for candidate in chosen},
    }
    rows: list[Row] = []
    for name, load in loaders.items():
        progress("Peak memory", len(rows), len(loaders))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows.append(
                {"engine": name, "peak_bytes": process.submit(_peak_bytes, load, ids).result()}
            )
    progress("Peak memory", len(rows), len(loaders))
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
