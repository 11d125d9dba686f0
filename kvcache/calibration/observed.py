"""A frozen model whose attention inputs can be observed. Calibration and training run on one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch

Sequences = Sequence[Sequence[int]]
# Called with a label, the steps finished and the total steps.
Progress = Callable[[str, int, int], None]


class AttentionInputs(NamedTuple):
    """The inputs of one layer's attention, for one sequence.

    Attributes:
        queries, keys, values: `[tokens, their heads, dim]`, after RoPE.
        hidden: `[tokens, hidden]`, after the layer's norm. A server's probe leaves it empty.
    """

    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    hidden: torch.Tensor


# Takes a layer's index and its inputs.
Observer = Callable[[int, AttentionInputs], object]


class AttentionLayer(NamedTuple):
    """What calibration needs to know about one layer.

    Attributes:
        scale: the factor of the attention logits.
        frequencies: the RoPE frequencies `[dim / 2]`, or None without RoPE.
        window: the sliding window, if it has one.
    """

    scale: float
    frequencies: torch.Tensor | None
    window: int | None


class ObservedModel(Protocol):
    layers: Sequence[AttentionLayer]
    context: int
    device: torch.device

    def observe(self, ids: Sequence[int], observer: Observer, start: int = 0) -> None:
        """Runs one sequence with exact attention, starting at position `start`."""

    def output_weight(self, layer: int) -> torch.Tensor:
        """Attention's output projection, `[hidden, query_heads * dim]`."""
