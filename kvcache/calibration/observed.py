"""A frozen model whose attention inputs can be observed. Calibration and training run on one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch

from kvcache.calibration.rope import Rope

Sequences = Sequence[Sequence[int]]
# Called with a label, the steps finished and the total steps.
Progress = Callable[[str, int, int], None]


class AttentionInputs(NamedTuple):
    """The inputs of one layer's attention, for one sequence.

    Attributes:
        queries, keys, values: `[tokens, their heads, dim]`, after RoPE. Where layers share K and V,
            each KV head's group has the queries of them all.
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
        rope: how its keys and queries turn, if they do.
        window: the sliding window, if it has one.
        is_latent: whether its keys are also its values.
        input_size: the channels of attention's input.
    """

    scale: float
    rope: Rope | None
    window: int | None
    is_latent: bool = False
    input_size: int = 0


class ObservedModel(Protocol):
    layers: Sequence[AttentionLayer]
    context: int
    device: torch.device

    def observe(self, ids: Sequence[int], observer: Observer, start: int = 0) -> None:
        """Runs one sequence with exact attention, starting at position `start`."""

    def output_weight(self, layer: int) -> torch.Tensor:
        """Attention's output projection `[rows, query_heads * value_dim]`.

        Only the length of each head's contribution matters, so the rows need not be the model's.
        """
