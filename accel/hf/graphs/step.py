"""The base model's decode step at one shape, as a CUDA graph."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from accel.hf.batch import ForwardBatch
from accel.hf.cache import CACHE_KEYWORD, PagedCache
from accel.hf.graphs import compiling
from accel.hf.graphs.capture import RefusingTheHost, UncapturableError, captured
from accel.hf.graphs.states import FixedStates
from drafters.control.costs import graph_size
from kvcache.fixed import FixedStore
from kvcache.quantization.codecs import MAX_DECODE_TOKENS


class Shape(NamedTuple):
    """A step's padded sizes. The sequences' tokens lie end to end, however many each has."""

    sequences: int
    tokens: int
    max_tokens: int

    @classmethod
    def of(cls, counts: list[int]) -> "Shape":
        tokens = graph_size(sum(counts))
        most = 1 if max(counts) == 1 else min(tokens, MAX_DECODE_TOKENS)
        return cls(graph_size(len(counts)), tokens, most)


class _Outputs(NamedTuple):
    """`hidden` is `[1, tokens, hidden]`, and `scores` what a `ScoreBuffer` closes with."""

    kind: Any
    hidden: torch.Tensor
    aux_hidden: torch.Tensor | None
    scores: tuple[torch.Tensor, torch.Tensor | None] | None


class Step:
    """Serves any cache that is like the one of `batch`.

    A loaded step may run any number of times: it stores the same K and V in the same slots.

    Args:
        options: the stock forward's keywords that are no tensors.
    """

    graph: torch.cuda.CUDAGraph
    _outputs: _Outputs

    def __init__(self, batch: ForwardBatch, shape: Shape, options: dict[str, Any]) -> None:
        self._runtime, like = batch.runtime, batch.cache
        self._store = FixedStore(like.store, *shape)
        self._cache = PagedCache(self._store)
        self._cache.aux_layers, self._cache.composition = like.aux_layers, like.composition
        first = like.states.sequences[0] if like.states else None
        self._states = FixedStates(first, shape.sequences) if first else None
        self._cache.states = self._states
        self._inputs = torch.zeros(2, 1, shape.tokens, dtype=torch.long, device=self._store.device)
        self._keywords = options | {"input_ids": self._inputs[0], "position_ids": self._inputs[1]}
        self._keywords[CACHE_KEYWORD] = self._cache
        self._loaded, self._kept_alive = 0, list[Any]()

    def load(self, batch: ForwardBatch, keywords: dict[str, Any]) -> None:
        """Takes a pass that has begun."""
        count, shape = batch.rows * batch.columns, (batch.rows, batch.columns)
        for target, name in zip(self._inputs, ("input_ids", "position_ids"), strict=True):
            target[0, :count].view(shape).copy_(keywords[name])
        # Padding that is all alike wakes the fewest experts.
        if count < self._loaded:
            self._inputs[:, :, count:].zero_()
        self._loaded = count
        self._store.point_at(batch.cache.store)
        if self._states and batch.cache.states:
            self._states.read_from(batch.cache.states)

    def rehearse(self, stock: Callable[..., Any]) -> None:
        """Runs the loaded step, and raises if a graph could not."""
        # What a model computes once, at its first step, may involve the host.
        self._run(stock, False)
        with RefusingTheHost():
            self._run(stock, False)

    def capture(self, stock: Callable[..., Any], is_compiled: bool, pool: Any) -> None:
        with compiling.settings():
            if is_compiled:
                self._run(stock, True)
            self.graph, self._outputs = captured(lambda: self._run(stock, is_compiled), pool)
        self._kept_alive = list(self._runtime.weights.derived.values())

    def hidden_of(self, batch: ForwardBatch) -> torch.Tensor:
        """`[rows, columns, hidden]`, until the next replay of any graph in the same pool."""
        return self._outputs.hidden[0, : self._loaded].unflatten(0, (batch.rows, batch.columns))

    def unload(self, batch: ForwardBatch) -> Any:
        """After a replay, does for `batch` what running it would have, and gives its output."""
        outputs, cache = self._outputs, batch.cache
        if outputs.aux_hidden is not None:
            batch.aux_hidden = outputs.aux_hidden[: self._loaded].clone()
        if outputs.scores and cache.score_buffer:
            cache.score_buffer.fill(*outputs.scores)
        if self._states and cache.states:
            self._states.write_to(cache.states)
        hidden = self.hidden_of(batch).clone()
        return outputs.kind(last_hidden_state=hidden, **{CACHE_KEYWORD: cache})

    def _run(self, stock: Callable[..., Any], is_compiled: bool) -> _Outputs:
        self._store.begin_pass()
        shape = self._inputs.shape[1:]
        batch = ForwardBatch(self._runtime, self._cache, shape[0], shape[1], None, None, "decode")
        batch.is_compiled = is_compiled
        output = batch.run(stock, self._keywords, cached_columns=1)
        if others := output.keys() - {"last_hidden_state", CACHE_KEYWORD}:
            raise UncapturableError(f"its forward also returns {min(others)}")
        scores = buffer.close() if (buffer := self._store.score_buffer) else None
        return _Outputs(type(output), output.last_hidden_state, batch.aux_hidden, scores)
