"""Replays a block drafter's round as a CUDA graph. Launched one by one, it costs half a pass."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from accel.errors import first_line, warn
from accel.hf.graphs.capture import RefusingTheHost, captured
from accel.hf.runtime import Runtime
from drafters.block_drafter.drafting import Tensors

MAX_GRAPHS = 32


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensors
    outputs: Tensors


class DraftGraphs:
    """A `Runner` for one workspace. A second call with the same inputs must change nothing.

    `runtime` is None in a server, whose model is not ours.
    """

    def __init__(self, runtime: Runtime | None = None) -> None:
        self._runtime, self._weights = runtime, ""
        self._graphs: dict[Hashable, _Graph] = {}
        self._has_failed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return DraftGraphs, (self._runtime,)

    def __call__(self, key: Hashable, function: Callable[..., Tensors], inputs: Tensors) -> Tensors:
        if self._runtime and not self._runtime.graphs:
            return function(*inputs)
        # A drafter may compute with the model's adapters, which PEFT can free.
        if self._runtime and self._weights != (weights := self._runtime.weights.value):
            self._graphs, self._weights = {}, weights
        key = (key, *(x.shape for x in inputs))
        with torch.cuda.device(inputs[0].device):
            if found := self._graphs.get(key):
                for fixed, given in zip(found.inputs, inputs, strict=True):
                    fixed.copy_(given)
                found.graph.replay()
                return [x.clone() for x in found.outputs]
            outputs = function(*inputs)
            if not self._has_failed:
                self._capture(key, function, [x.clone() for x in inputs])
            return outputs

    def _capture(self, key: Hashable, function: Callable[..., Tensors], inputs: Tensors) -> None:
        if len(self._graphs) == MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        pool = next((found.graph.pool() for found in self._graphs.values()), None)
        try:
            with RefusingTheHost():
                function(*inputs)
            graph, outputs = captured(lambda: function(*inputs), pool, not self._runtime)
            self._graphs[key] = _Graph(graph, inputs, outputs)
        except Exception as error:  # a method's own code may raise anything
            self._has_failed = True
            warn(f"drafting without CUDA graphs, which is slower: {first_line(error)[:200]}")
