"""Runs a stock recurrent module on each sequence's own tokens and state."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from transformers import Cache

from accel.errors import AccelError
from accel.hf.batch import current_batch
from accel.hf.recurrent_state import joined, row_of
from accel.probe.skeleton import scan_chunk
from quant.transfers import upload

_Stock: Any = object


class RecurrentLayer(_Stock):
    """Mixed into the stock module's class. Sequences with equally many new tokens run together.

    Attributes:
        is_stepwise: whether the module uses its state only when it is given a single token.
    """

    is_stepwise: bool

    def prepare(self, name: str, empty_state: Any, is_stepwise: bool) -> None:
        self.state_name, self.empty_state, self.is_stepwise = name, empty_state, is_stepwise
        self.largest_chunk = scan_chunk(self)

    @torch.compiler.disable
    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        batch, name = current_batch(), self.state_name
        states, counts = batch.cache.states, batch.cache.store.counts
        assert states
        shapes = ((batch.rows, batch.columns), (1, batch.columns))

        def per_token(x: Any) -> Any:
            if isinstance(x, torch.Tensor) and x.shape[:2] in shapes:
                return _Tokens(batch.tokens(x.expand(batch.rows, *x.shape[1:])))
            return _CACHE if x is batch.cache else x

        inputs = tree_map(per_token, (arguments, keywords))
        run = partial(_run, super().forward, self, batch.runtime.depth)
        starts = list(itertools.accumulate(counts, initial=0))
        groups: dict[tuple[int, bool], list[int]] = {}
        for sequence, count in enumerate(counts):
            if count:
                groups.setdefault((count, not states.sequences[sequence].length), []).append(
                    sequence
                )

        if not groups:
            raise AccelError("attention_mask hides every token of the input")
        outputs, places = [], []
        for (count, _), sequences in groups.items():
            tokens = [starts[n] + offset for n in sequences for offset in range(count)]
            chosen = None if len(groups) == 1 else tokens
            given = _with_tokens(inputs, lambda x, at=chosen, n=count: _rows(x, at, n))
            output, state = run([states.sequences[n].layers.get(name) for n in sequences], given)
            for row, sequence in enumerate(sequences):
                may_roll_back = batch.mode == "decode" and count > 1
                replay = partial(_replay, run, inputs, starts[sequence]) if may_roll_back else None
                states.put(sequence, name, row_of(state, row), replay)
            outputs.append(output)
            places += tokens

        def laid_out(*parts: Any) -> Any:
            if not isinstance(parts[0], torch.Tensor):
                return parts[0]
            if len(parts) == 1:
                return batch.cells(parts[0].flatten(0, 1))
            order = upload(places, parts[0].device).argsort()
            return batch.cells(torch.cat([part.flatten(0, 1) for part in parts])[order])

        return tree_map(laid_out, *outputs)


class _Tokens:
    """An argument that has an entry for each token."""

    def __init__(self, values: torch.Tensor) -> None:
        self.values = values


_CACHE = object()


def _rows(x: torch.Tensor, tokens: list[int] | None, count: int) -> torch.Tensor:
    """These entries of `x` `[tokens, ...]`, or all, as `[sequences, count, ...]`."""
    return (x if tokens is None else x[upload(tokens, x.device)]).unflatten(0, (-1, count))


def _with_tokens(inputs: Any, choose: Callable[..., torch.Tensor]) -> Any:
    return tree_map_only(_Tokens, lambda tokens: _Tokens(choose(tokens.values)), inputs)


def _run(stock: Any, module: RecurrentLayer, depth: int, states: list[Any], inputs: Any) -> Any:
    """The module's output and its new state. A state is None at the start of a sequence."""
    state = joined([module.empty_state] if states[0] is None else states)
    # The module asks for its own index, whichever that is.
    cache = Cache(layers=[state] * depth)

    def call(columns: slice) -> Any:
        def filled(x: Any) -> Any:
            return x.values[:, columns] if isinstance(x, _Tokens) else cache if x is _CACHE else x

        arguments, keywords = tree_map(filled, inputs)
        return stock(*arguments, **keywords)

    hidden = next(x for x in tree_leaves(inputs) if isinstance(x, _Tokens)).values
    count = hidden.shape[1]
    if module.largest_chunk and hidden.is_cpu:
        # The scan would pad a draft block to hundreds of tokens.
        module.chunk_size = min(module.largest_chunk, count)
    if not module.is_stepwise or states[0] is None:
        return call(slice(None)), state
    steps = [call(slice(column, column + 1)) for column in range(count)]
    return tree_map(lambda *x: torch.cat(x, 1) if torch.is_tensor(x[0]) else x[0], *steps), state


@torch.no_grad()
def _replay(run: Callable[..., Any], inputs: Any, start: int, state: Any, count: int) -> Any:
    return run([state], _with_tokens(inputs, lambda x: x[None, start : start + count]))[1]
