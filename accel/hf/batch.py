"""One forward of the model, as its layers see it."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from accel.errors import AccelError
from accel.hf.cache import PagedCache
from accel.hf.runtime import Runtime
from accel.hf.token_log import cells_of
from accel.probe.attention import Use
from drafters.base import FINAL, Shortcut
from kvcache.calibration.observed import AttentionInputs, Observer
from kvcache.layer import Mode


@dataclass
class ForwardBatch:
    """The input is `[rows, columns]`, and its real tokens are the store's new ones, in order.

    Attributes:
        real: `[rows, columns]`, on the CPU, false on padding. None if there is none.
        last_position: that of the whole input, if this is one chunk of it.
        is_prompt: whether nobody reads its logits, but for the last.
        shortcut: what decides how each layer runs, if not all simply do.
        calls: the attention calls so far.
        is_compiled: whether the stock layers run through `torch.compile`.
        hidden: the input of the attention module that is running.
        layer_outputs: those of the cache's `aux_layers`, each `[rows, columns, hidden]`.
        aux_hidden: the same after the pass, as `[tokens, aux_layers, hidden]`.
    """

    runtime: Runtime
    cache: PagedCache
    rows: int
    columns: int
    real: torch.Tensor | None
    observer: Observer | None
    mode: Mode
    last_position: int | None = None
    is_prompt: bool = False
    shortcut: Shortcut | None = None
    is_compiled: bool = False
    hidden: torch.Tensor | None = None
    layer_outputs: dict[int, torch.Tensor] = field(default_factory=dict)
    aux_hidden: torch.Tensor | None = None
    calls: int = 0
    _real_cells: dict[torch.device, torch.Tensor] = field(default_factory=dict)
    _angles: dict[int, tuple[torch.Tensor, ...]] = field(default_factory=dict)
    _observed: dict[int, list[AttentionInputs]] = field(default_factory=dict)

    def run(self, stock: Callable[..., Any], keywords: dict[str, Any], cached_columns: int) -> Any:
        """Calls the base model's stock forward, once."""
        cache = self.cache
        token, cache.running_columns = running_batch.set(self), cached_columns
        try:
            output = stock(**keywords)
        finally:
            running_batch.reset(token)
            cache.running_columns, cache.handed = None, ()
        if cache.aux_layers:
            like = (self.runtime.device, self.runtime.dtype)
            self.layer_outputs[FINAL] = output.last_hidden_state
            outputs = [self.layer_outputs[index].to(*like) for index in cache.aux_layers]
            self.aux_hidden = self.tokens(torch.stack(outputs, 2))
        return output

    def next_use(self) -> Use:
        self.calls += 1
        return self.runtime.anatomy.uses[self.calls - 1]

    def tokens(self, cells: torch.Tensor) -> torch.Tensor:
        """`[rows, columns, ...]` as contiguous `[tokens, ...]`, without the padding."""
        if self.real is None:
            return cells.flatten(0, 1).contiguous()
        return cells.flatten(0, 1).index_select(0, self.real_cells(cells.device))

    def heads(self, x: torch.Tensor) -> torch.Tensor:
        """Transformers' `[rows, heads, columns, dim]` as contiguous `[tokens, heads, dim]`."""
        if self.columns == 1 and self.real is None:
            return x.squeeze(2).contiguous()
        return self.tokens(x.transpose(1, 2))

    def cells(self, tokens: torch.Tensor) -> torch.Tensor:
        """The reverse of `tokens`. Padding gets zeros."""
        if self.real is None:
            if self.columns == 1:
                return tokens.unsqueeze(1)
            return tokens.view(self.rows, self.columns, *tokens.shape[1:])
        cells = tokens.new_zeros(self.rows, self.columns, *tokens.shape[1:])
        cells.flatten(0, 1).index_copy_(0, self.real_cells(tokens.device), tokens)
        return cells

    def real_cells(self, device: torch.device) -> torch.Tensor:
        """`[tokens]`, indices along the rows. Indexing by a mask would wait for a GPU."""
        if device not in self._real_cells:
            every = torch.ones(self.rows, self.columns, dtype=torch.bool, device="cpu")
            self._real_cells[device] = cells_of(every if self.real is None else self.real, device)
        return self._real_cells[device]

    def angles(self, cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """RoPE's `[rows or 1, columns, dim]` as `[tokens, dim]`, cached for this pass."""
        if id(cos) not in self._angles:
            flat = (self.tokens(x.expand(self.rows, -1, -1)) for x in (cos, sin))
            self._angles[id(cos)] = (*flat, cos)
        return self._angles[id(cos)][:2]

    @property
    def is_watched(self) -> bool:
        """Whether `show` has anyone to show attention's inputs to."""
        return bool(self.observer or self.cache.evicting or self.cache.score_buffer)

    def attention_input(self) -> torch.Tensor:
        """`[tokens, hidden]`."""
        assert self.hidden is not None
        return self.tokens(self.hidden)

    def show(self, use: Use, inputs: AttentionInputs) -> None:
        """Gives a layer's inputs to the eviction policy and to the observer."""
        if use.is_first and (buffer := self.cache.score_buffer):
            buffer.add(use.layer, inputs.hidden, *inputs[:3], use.scale)
        if not self.observer:
            return
        self._observed.setdefault(use.layer, []).append(inputs)
        if use.is_last:
            first, *others = self._observed.pop(use.layer)
            groups = (x.queries.unflatten(1, (first.keys.shape[1], -1)) for x in (first, *others))
            queries = torch.cat([group.to(first.keys) for group in groups], 2).flatten(1, 2)
            self.observer(use.layer, first._replace(queries=queries))


# Not every model passes its keywords on to its layers, so they find the batch here.
running_batch: ContextVar[ForwardBatch] = ContextVar("running_batch")


def current_batch() -> ForwardBatch:
    if (batch := running_batch.get(None)) is None:
        raise AccelError("the layers of a loaded model run only inside its own forward")
    return batch
