"""Decides which passes replay a graph, and captures each shape when it first comes up."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from accel.errors import first_line, warn
from accel.hf.batch import ForwardBatch
from accel.hf.cache import CACHE_KEYWORD
from accel.hf.forward import is_given
from accel.hf.graphs import compiling
from accel.hf.graphs.capture import UncapturableError
from accel.hf.graphs.snapshot import Snapshot
from accel.hf.graphs.step import Shape, Step
from accel.hf.runtime import Runtime
from accel.hf.stats import collector_of
from accel.probe.configs import fixed_rope_length
from quant.kernels import backends

# With more tokens, a GPU takes longer over a step than the host does to launch it.
MAX_TOKENS = 512
MAX_GRAPHS = 64
# A model that changes again within this many steps is not captured until it has rested as long.
RESTING_STEPS = 8
# Rounding in 16 bits through all the layers comes to a few per cent. A wrong graph gives about 1.
TOLERANCE = 0.15
NO_MEMORY = "the GPU had no memory left for one"
_SHORTCUT = "the host decides at each of tide's routers which layers run"
_INPUTS = ("input_ids", "position_ids", CACHE_KEYWORD)


class Graphs:
    """One model's graphs. They share a memory pool, and serve all its caches and threads."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        # A step, or why that one cannot be captured.
        self._steps: dict[Any, Step | str] = {}
        self._snapshot: Snapshot | None = None
        self._weights, self._compiles, self._has_stock_layers = "", True, False
        self._rested, self._is_restless = RESTING_STEPS, False
        self._said: set[str] = set()
        self._last_stream: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Graphs, ()

    def run(self, stock: Callable[..., Any], batch: ForwardBatch, keywords: dict[str, Any]) -> Any:
        """The output of a pass that has begun, or None if the caller must run it eagerly."""
        runtime, store = batch.runtime, batch.cache.store
        if batch.mode == "prefill" or not any(store.lengths):
            return self._start_afresh()
        if batch.real is not None or batch.observer or sum(store.counts) > MAX_TOKENS:
            return None
        if obstacle := obstacle_of(runtime) or _obstacle_in(batch, keywords):
            return self._go_without(obstacle)
        # The references read lengths on the host, and have announced themselves.
        if backends.backend_on(runtime.device) != backends.TRITON:
            return None
        with self._lock, torch.cuda.device(runtime.device):
            if isinstance(step := self._replayed(stock, batch, keywords), str):
                return self._go_without(step)
            if collector := collector_of(runtime):
                collector.graph_passes += 1
            return step.unload(batch)

    def _start_afresh(self) -> Any:
        """A new prompt: changes before it were not between steps, and memory may be free again."""
        with self._lock:
            self._rested, self._is_restless = RESTING_STEPS, False
            self._steps = {key: step for key, step in self._steps.items() if step != NO_MEMORY}

    def _go_without(self, reason: str) -> Any:
        self._say(f"decoding without CUDA graphs, which is slower, since {reason}")

    def _replayed(
        self, stock: Callable[..., Any], batch: ForwardBatch, keywords: dict[str, Any]
    ) -> Step | str:
        cache, shape = batch.cache, Shape.of(list(batch.cache.store.counts))
        options = {name: x for name, x in keywords.items() if _is_option(name, x)}
        # A step keeps its constants alive, so their ids stay theirs.
        constants = (cache.aux_layers, cache.is_adapted, *map(id, cache.store.constants))
        key = (shape, *sorted(options.items()), *constants)
        self._follow_stream()
        if isinstance(step := self._steps.get(key), Step):
            step.load(batch, keywords)
            step.graph.replay()
        # The host looks for changes while the GPU works, and seldom has to start again.
        snapshot = self._checked_snapshot(batch.runtime)
        if snapshot.obstacle or snapshot.needs_gradients():
            return snapshot.obstacle or "a weight needs its gradient; use torch.no_grad()"
        if self._is_restless:
            return "the model's modules change between steps"
        if key not in self._steps:
            if len(self._steps) == MAX_GRAPHS:
                del self._steps[next(iter(self._steps))]
            with torch.inference_mode(False), torch.no_grad():
                self._steps[key] = self._captured(stock, batch, keywords, shape, options)
        return self._steps[key]

    def _follow_stream(self) -> None:
        """The graphs share their buffers, so a step waits for one on another stream."""
        stream = torch.cuda.current_stream()
        if self._last_stream not in (None, stream):
            stream.wait_stream(self._last_stream)
        self._last_stream = stream

    def _checked_snapshot(self, runtime: Runtime) -> Snapshot:
        weights = runtime.weights.value
        if self._snapshot and weights == self._weights and not self._snapshot.is_stale():
            self._rested += 1
            self._is_restless &= self._rested < RESTING_STEPS
            return self._snapshot
        if self._snapshot:
            self._is_restless, self._rested = self._rested < RESTING_STEPS, 0
        self._steps.clear()
        self._has_stock_layers = compiling.prepare(runtime)
        self._snapshot, self._weights = Snapshot(runtime.body), weights
        return self._snapshot

    def _captured(
        self,
        stock: Callable[..., Any],
        batch: ForwardBatch,
        keywords: dict[str, Any],
        shape: Shape,
        options: dict[str, Any],
    ) -> Step | str:
        """A step that has been replayed for this batch and gave what the stock forward gives."""
        pool = next((x.graph.pool() for x in self._steps.values() if isinstance(x, Step)), None)

        def capture(is_compiled: bool) -> None:
            step.capture(stock, is_compiled, pool)
            eager = replace(batch, layer_outputs={}, _angles={})
            expected = eager.run(stock, keywords, 1).last_hidden_state.float()
            step.graph.replay()
            errors = (step.hidden_of(batch) - expected).norm(dim=-1) / expected.norm(dim=-1)
            # The median, since a last bit may send a token to another expert.
            if expected.isfinite().all() and not (error := float(errors.median())) < TOLERANCE:
                raise UncapturableError(f"a replay differs from the stock forward by {error:.2g}")

        try:
            (step := Step(batch, shape, options)).load(batch, keywords)
            step.rehearse(stock)
        except Exception as error:  # a model's own code may raise anything
            return _reason_of(error)
        is_compiled = self._compiles and self._has_stock_layers
        if (failure := _failure_of(capture, is_compiled)) and is_compiled:
            if plain_failure := _failure_of(capture, False):
                return plain_failure
            self._compiles = failure == NO_MEMORY
            self._say(f"decoding without torch.compile, which is slower, since {failure}")
            return step
        return failure or step

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message)


def obstacle_of(runtime: Runtime) -> str | None:
    """Why none of this model's steps can be captured, if that is known without trying."""
    if runtime.is_split:
        return "the model lies on several devices"
    if runtime.exits:
        return _SHORTCUT
    if not runtime.anatomy.follows_positions:
        return "the model places tokens by the cache's length"
    if fixed_rope_length(runtime.anatomy.config):
        return "its RoPE scaling changes with the length"
    return None


def _obstacle_in(batch: ForwardBatch, keywords: dict[str, Any]) -> str | None:
    cache = batch.cache
    for name, x in keywords.items():
        if name not in _INPUTS and is_given(x) and not _is_option(name, x):
            return f"the step has {name}"
    if batch.shortcut:
        return _SHORTCUT
    if not cache.store.is_dense:
        return "the scan has started"
    if cache.states and (set(cache.store.counts) != {1} or not all(cache.store.lengths)):
        return "recurrent layers are captured only with one token in every row"
    return "autocast is on" if torch.is_autocast_enabled("cuda") else None


def _is_option(name: str, value: Any) -> bool:
    return name not in _INPUTS and isinstance(value, int | str | None)


def _failure_of(capture: Callable[[bool], None], is_compiled: bool) -> str | None:
    try:
        capture(is_compiled)
    except Exception as error:  # the compiler's and the driver's errors have no common base
        return _reason_of(error)
    return None


def _reason_of(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return NO_MEMORY
    is_ours = isinstance(error, UncapturableError)
    return str(error) if is_ours else f"the capture fails: {first_line(error)[:200]}"
