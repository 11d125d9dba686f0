"""What a policy is, and the two that need no training."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, Self

import torch


class Tokens(NamedTuple):
    """New tokens as some layers see them.

    Attributes:
        hidden: `[layers, tokens, hidden]`, attention's input, after the layer's norm.
        keys: `[layers, tokens, heads, dim]`, after RoPE.
        values: as `keys`.
    """

    hidden: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor


@dataclass(frozen=True)
class Policy:
    """A token gets a note when it arrives, and a score when it leaves the recent window.

    A note depends on its token alone, so drafts that are taken back leave no trace.

    Attributes:
        weights: float32, each `[layers, heads or 1, ...]`.
        quantiles: `[n]`, of the scores of all heads on typical text, at evenly spaced levels.
        decay: what a score loses with each token of age. The order of two tokens never changes.
        has_threshold: whether scores compare between heads, so that heads may keep unequal shares.
        has_memory: whether a score depends on later tokens too.
    """

    weights: Mapping[str, torch.Tensor] = field(default_factory=dict)
    quantiles: torch.Tensor | None = None
    decay: ClassVar[float] = 0.0
    has_threshold: ClassVar[bool] = False
    has_memory: ClassVar[bool] = False
    feature_size: ClassVar[int] = 1
    memory_size: ClassVar[int] = 0

    def note(self, tokens: Tokens, layers: slice = slice(None)) -> torch.Tensor:
        """Float32 `[layers, heads, tokens, feature_size]`, for float32 `tokens` of these layers."""
        raise NotImplementedError

    def score(
        self, notes: torch.Tensor, memory: torch.Tensor | None, delay: int
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The scores `[layers, heads, tokens]`, and the memory for the next call.

        Args:
            notes: `[layers, heads, tokens + delay, feature_size]`.
            delay: how many later tokens a score may see. It is 0 without a memory.
        """
        return notes[..., 0], None

    def to(self, device: torch.device) -> Self:
        return self._mapped(lambda tensor: tensor.to(device))

    def of_heads(self, heads: slice) -> Self:
        return self._mapped(lambda tensor: tensor if tensor.shape[1] == 1 else tensor[:, heads])

    def _mapped(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        return replace(self, weights={k: change(x).contiguous() for k, x in self.weights.items()})


class Window(Policy):
    """Keeps the sinks and the latest tokens, as StreamingLLM does (arXiv 2309.17453)."""

    decay = 1.0

    def note(self, tokens: Tokens, layers: slice = slice(None)) -> torch.Tensor:
        return torch.zeros_like(tokens.keys[..., :1]).transpose(1, 2)


class KeyNorm(Policy):
    """Keeps the shortest keys (arXiv 2406.11430)."""

    def note(self, tokens: Tokens, layers: slice = slice(None)) -> torch.Tensor:
        return -tokens.keys.norm(dim=-1, keepdim=True).transpose(1, 2)
