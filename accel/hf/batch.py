"""One forward of the model, as its layers see it."""

from contextvars import ContextVar
from dataclasses import dataclass, field

import torch

from accel.errors import AccelError
from accel.hf.cache import PagedCache
from accel.hf.runtime import Runtime
from accel.probe.attention import Use
from kvcache.calibration.observed import AttentionInputs, Observer
from kvcache.layer import Mode


@dataclass
class ForwardBatch:
    """The input is `[rows, columns]`, and its real tokens are the store's new ones, in order.

    Attributes:
        real: `[rows, columns]`, false on padding. None if there is none.
        last_position: that of the whole input, if this is one chunk of it.
        hidden: the input of the attention module that is running.
    """

    runtime: Runtime
    cache: PagedCache
    rows: int
    columns: int
    real: torch.Tensor | None
    observer: Observer | None
    mode: Mode
    last_position: int | None = None
    hidden: torch.Tensor | None = None
    _calls: int = 0
    _angles: dict[int, tuple[torch.Tensor, ...]] = field(default_factory=dict)
    _observed: dict[int, list[AttentionInputs]] = field(default_factory=dict)

    def next_use(self) -> Use:
        self._calls += 1
        return self.runtime.anatomy.uses[self._calls - 1]

    def tokens(self, cells: torch.Tensor) -> torch.Tensor:
        """`[rows, columns, ...]` as contiguous `[tokens, ...]`, without the padding."""
        if self.real is None:
            return cells.flatten(0, 1).contiguous()
        return cells[self.real.to(cells.device)]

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
        cells[self.real.to(tokens.device)] = tokens
        return cells

    def angles(self, cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """RoPE's `[rows or 1, columns, dim]` as `[tokens, dim]`, cached for this pass."""
        if id(cos) not in self._angles:
            flat = (self.tokens(x.expand(self.rows, -1, -1)) for x in (cos, sin))
            self._angles[id(cos)] = (*flat, cos)
        return self._angles[id(cos)][:2]

    @property
    def is_watched(self) -> bool:
        """Whether `show` has anyone to show attention's inputs to."""
        return bool(self.observer or self.cache.evicting)

    def attention_input(self) -> torch.Tensor:
        """`[tokens, hidden]`."""
        assert self.hidden is not None
        return self.tokens(self.hidden)

    def show(self, use: Use, inputs: AttentionInputs) -> None:
        """Gives a layer's inputs to the eviction policy and to the observer."""
        if use.is_first and (store := self.cache.evicting) and store.score_buffer:
            store.score_buffer.add(use.layer, inputs.hidden, *inputs[:3], use.scale)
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
