"""The interface of an eviction policy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, Self

import torch

from kvcache.quantization.codecs import MAX_DECODE_TOKENS


class Tokens(NamedTuple):
    """New tokens, as some layers see them. All tensors are float32.

    Attributes:
        hidden: `[layers, tokens, hidden]`, attention's input, after the layer's norm.
        keys: `[layers, tokens, heads, dim]`, after RoPE.
        values: `[layers, tokens, heads, value_dim]`.
    """

    hidden: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor


@dataclass(frozen=True)
class Policy:
    """Scores tokens; the highest scores are kept. A subclass works in one of two ways.

    - It scores each token once. `features` runs when the token arrives, and `score` when it leaves
      the recent window. Features depend on their token alone, so a rejected draft leaves no trace.
    - It sets `query_window`, and `score_keys` scores all cached tokens again at each eviction.

    Attributes:
        weights: float32, each `[layers, heads or 1, ...]`.
        quantiles: `[n]`, evenly spaced quantiles of all heads' scores on typical text.
        decay: what a score loses with each token of age.
        has_threshold: whether scores are comparable across heads, so heads may keep unequal shares.
        memory_size: the floats that `score` carries from call to call, in each head.
        query_window: how many of the latest queries `score_keys` gets.
    """

    weights: Mapping[str, torch.Tensor] = field(default_factory=dict)
    quantiles: torch.Tensor | None = None

    decay: ClassVar[float] = 0.0
    has_threshold: ClassVar[bool] = False
    feature_size: ClassVar[int] = 1
    memory_size: ClassVar[int] = 0
    query_window: ClassVar[int] = 0

    def features(self, tokens: Tokens, layers: slice = slice(None)) -> torch.Tensor:
        """`[layers, heads, tokens, feature_size]`. `layers` says which weights apply."""
        return torch.zeros_like(tokens.keys[..., :1]).transpose(1, 2)

    def score(
        self, features: torch.Tensor, memory: torch.Tensor | None, delay: int
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The scores `[layers, heads, tokens]`, and the memory for the next call.

        Args:
            features: `[layers, heads, tokens + delay, feature_size]`.
            delay: how many later tokens a score may see. It is 0 without a memory.
        """
        return features[..., 0], None

    def score_keys(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """One layer's scores `[heads, tokens]`, which are ranked in float16.

        Args:
            queries: `[heads, group, n, dim]`, those of the last n keys, times attention's scale.
            keys: `[heads, tokens, dim]`, all cached keys of each head, in position order.
        """
        raise NotImplementedError

    def delay(self, window: int) -> int:
        """The memory lags one draft block behind, so that a rollback never has to undo it."""
        return max(0, window - MAX_DECODE_TOKENS) if self.memory_size else 0

    def tensors(self) -> dict[str, torch.Tensor]:
        """The tensors that a bundle stores."""
        named = {**self.weights, "quantiles": self.quantiles}
        return {name: x.cpu().contiguous() for name, x in named.items() if x is not None}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, torch.Tensor]) -> Self:
        weights = {name: x.float() for name, x in tensors.items() if name != "quantiles"}
        return cls(weights, tensors["quantiles"].float() if "quantiles" in tensors else None)

    def to(self, device: torch.device) -> Self:
        return self._mapped(lambda tensor: tensor.to(device))

    def of_heads(self, heads: slice) -> Self:
        return self._mapped(lambda tensor: tensor if tensor.shape[1] == 1 else tensor[:, heads])

    def _mapped(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        return replace(self, weights={k: change(x).contiguous() for k, x in self.weights.items()})
