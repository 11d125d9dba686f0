"""Decoding from end to end, as `accel-bench speed` times it, on random weights."""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from accel.config.kv import EXACT
from accel.hf.modules import take_over
from accel.hf.packed_modules import PackedLinear
from bench.core import timing
from bench.core.results import Row
from bench.core.rounding import plainly_rounded
from bench.engines import alone, static_cache
from bench.engines.decoding import Generating
from bench.gpu import models, targets
from bench.gpu.stage import Stage
from bench.kernels.packed_linears import random_head
from kvcache.eviction.rule import EVICT_EVERY
from quant.grids import Grid
from quant.kernels.check import worst_error

EAGER = "transformers"
STATIC = EAGER + static_cache.SUFFIX


class Work(NamedTuple):
    """Each of `rounds` times `tokens` steps. Only if it `times_prompt` is that read twice."""

    batch: int
    context: int
    tokens: int
    rounds: int
    times_prompt: bool = False


TINY = Work(2, 62, 2, 1)
# It gives its measurement, and further columns.
Contender = Callable[[Stage, Work], tuple[alone.Measured, Row]]


def short(stage: Stage) -> Iterator[Row]:
    contenders: dict[str, Contender] = {
        "accel exact": _ours,
        STATIC: partial(_peer, is_static=True),
        EAGER: _peer,
        "accel int4": partial(_ours, kv="int4"),
        "accel exact, no graphs": partial(_ours, cuda_graphs=False),
    }
    return _compared(stage, Work(1, 1000, 24, 5), contenders, STATIC, targets.DECODE)


def long(stage: Stage) -> Iterator[Row]:
    contenders: dict[str, Contender] = {
        "accel int4": partial(_ours, kv="int4"),
        STATIC: partial(_peer, is_static=True),
        EAGER: _peer,
        "accel int2": partial(_ours, kv="int2"),
    }
    return _compared(stage, Work(8, 32768, 12, 3), contenders, STATIC, targets.LONG_DECODE)


def packed(stage: Stage) -> Iterator[Row]:
    contenders: dict[str, Contender] = {
        "accel": _ours,
        "accel, 4-bit layers and head": partial(_ours, bits=4),
        "accel, 8-bit layers, 4-bit head": partial(_ours, bits=8),
    }
    return _compared(stage, Work(1, 1000, 24, 5, times_prompt=True), contenders, "accel")


def evicting(stage: Stage) -> Iterator[Row]:
    """Every round has an eviction. One policy scores each token once, and one the whole cache."""
    contenders: dict[str, Contender] = {"accel int4": partial(_ours, kv="int4")}
    for policy in ("key-norm", "snapkv"):
        contenders[f"accel int4, {policy} 0.25"] = partial(
            _ours, kv="int4", evict=policy, keep=0.25, recent=stage.pick(128, 16)
        )
    work = Work(4, 16384, EVICT_EVERY, 3, times_prompt=True)
    return _compared(stage, work, contenders, "accel int4")


def _compared(
    stage: Stage,
    work: Work,
    contenders: Mapping[str, Contender],
    baseline: str,
    target: targets.Target | None = None,
) -> Iterator[Row]:
    """The `target` is for the first contender over the `baseline`."""
    work, first = stage.pick(work, TINY), next(iter(contenders))
    seconds: dict[str, list[float]] = {}
    for name in stage.in_time(contenders):
        started = time.monotonic()
        run = partial(contenders[name], stage, work)
        found = static_cache.attempted(name, run, stage.device) if EAGER in name else run()
        row: Row = {"engine": name, "batch": work.batch, "context": work.context}
        if not found:
            yield row | {"unavailable": "it fails"}
            continue
        (measured, more), seconds[name] = found, found[0].seconds
        row["tokens_per_second"] = timing.spread([work.batch / s for s in seconds[name]])
        if baseline in seconds:
            row["over_baseline"] = timing.ratio(seconds[baseline], seconds[name])
        row |= {"in_graphs": measured.in_graphs, "kv_bytes": measured.kv_bytes}
        yield row | more | {"wall_seconds": time.monotonic() - started}
        if target and name == baseline:
            doubt = "the baseline replayed no graphs" if measured.in_graphs < 1 else None
            yield target.judged(stage, timing.ratio(seconds[name], seconds[first]), doubt)


def _peer(stage: Stage, work: Work, is_static: bool = False) -> tuple[alone.Measured, Row]:
    # This frees the graphs of an earlier one.
    torch.compiler.reset()
    model = models.plain(stage)
    room = alone.room_for(work.context, work.tokens, work.rounds) if is_static else None
    engine = alone.peer(model, models.random_ids(model, work.batch, work.context), room)
    return alone.measure(engine, work.tokens, work.rounds), {}


def _ours(stage: Stage, work: Work, bits: int = 0, **options: Any) -> tuple[alone.Measured, Row]:
    model = models.plain(stage)
    model = models.loaded(_packed(model, bits) if bits else model, **options)
    start = partial(Generating, model, models.random_ids(model, work.batch, work.context))
    engine = alone.warmed_up(start, stage.device) if work.times_prompt else start()
    measured = alone.measure(engine, work.tokens, work.rounds)
    row: Row = {"prompt_seconds": engine.prompt_seconds} if work.times_prompt else {}
    actual, expected = models.next_logits(engine)
    errors = {"error": worst_error(actual, expected)}
    if not bits and options.get("kv", EXACT) == EXACT:
        theirs = models.plain(stage)(engine.ids[-1:], use_cache=False, logits_to_keep=1)
        errors["error_to_transformers"] = worst_error(actual, theirs.logits[0, 0])
    return measured, row | errors | {"ok": max(errors.values()) < models.TOLERANCE}


def _packed(model: Any, bits: int) -> Any:
    """Gives a plain model the modules that a packed checkpoint's would have."""
    linears: list[Any] = [x for x in model.modules() if isinstance(x, torch.nn.Linear)]
    for module in linears:
        dense, is_head = module.weight, module is model.get_output_embeddings()
        take_over(module, PackedLinear)
        module.hide("weight")
        module.like = dense.new_empty(0)
        if is_head:
            with dense.device:
                module.matrix = random_head(len(dense), dense.shape[1], dense.dtype)
        else:
            module.matrix = plainly_rounded(dense, Grid(bits), dense.device, dense.dtype)
    return model
