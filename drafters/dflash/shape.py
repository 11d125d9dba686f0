"""A drafter's architecture, attention masks and frozen tables."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from quant.transfers import upload
from quant.weights import Weight

TABLE_HEAD, MLP_HEAD = MARKOV_HEADS = ("vanilla", "accel_mlp")
HIDDEN_CONTEXT, KV_CONTEXT, HYBRID_CONTEXT = CONTEXTS = ("hidden", "kv", "hybrid")
# RoPE's cosines and sines, each `[positions, dim]`.
Angles = tuple[torch.Tensor, ...]


class LayerMask(NamedTuple):
    """A query attends to tokens less than `window` away, and to later slots unless causal."""

    window: int | None
    is_causal: bool

    def allows(self, distances: torch.Tensor) -> torch.Tensor:
        """For `distances` `[rows, keys]`, the query's position minus the key's."""
        near = distances.abs() < (self.window or 2**62)
        return near & (distances >= 0) if self.is_causal else near


class MethodSettings(NamedTuple):
    """The settings of a method in `drafters.methods`. It may ignore some of them."""

    name: str
    rank: int
    passes: int
    proposal_mix: str


@dataclass(frozen=True)
class Shape:
    """A block is the anchor, which is the newest committed token, and then masks.

    Attributes:
        layer_ids: the target's layers whose outputs are the aux hidden states.
        is_shifted: whether slot k drafts the token after it. Otherwise it fills in its own, and the
            anchor's slot drafts nothing.
        frequencies: RoPE's radians for each position, for each pair of a head's channels.
        markov: the head that corrects a slot by the token drafted before it, if there is one.
        head_rows: the rows of the drafter's own output head, or 0 if it uses the target's.
        context: whether it attends to the aux hidden states, to the keys and values of the layers
            after them, or to both.
        kv_width: the channels of one such layer's keys.
    """

    hidden: int
    vocabulary: int
    layer_ids: tuple[int, ...]
    block: int
    is_shifted: bool
    mask_token: int
    layer_masks: tuple[LayerMask, ...]
    heads: int
    kv_heads: int
    dim: int
    inner: int
    frequencies: tuple[float, ...]
    rope_scale: float = 1.0
    eps: float = 1e-6
    has_bias: bool = False
    embedding_scale: float = 1.0
    markov: str | None = None
    markov_rank: int = 0
    has_embedding: bool = False
    head_rows: int = 0
    method: MethodSettings | None = None
    context: str = HIDDEN_CONTEXT
    kv_width: int = 0

    @property
    def drafts(self) -> int:
        return self.block - (not self.is_shifted)

    def angles(self, positions: torch.Tensor, dtype: torch.dtype) -> Angles:
        """RoPE's cosines and sines `[n, dim]` at `positions` `[n]`."""
        angles = positions[:, None] * _both_halves(self.frequencies, positions.device)
        parts = (angles.cos(), angles.sin())
        return tuple((x if self.rope_scale == 1 else x * self.rope_scale).to(dtype) for x in parts)


class Tables(NamedTuple):
    """The frozen embedding and output head, usually the target's own.

    Attributes:
        ids: `[n]`, the tokens that may be drafted, or None for all.
        is_head_reduced: whether `head` holds only the rows of `ids`. If not, context tokens may be
            drafted too.
        target_kv: maps features `[tokens, aux_layers, hidden]` to the keys and values of the
            target's next layers, `[2, tokens, aux_layers, kv_width]`.
    """

    embedding: Weight
    head: Weight
    ids: torch.Tensor | None = None
    is_head_reduced: bool = False
    target_kv: Callable[[torch.Tensor], torch.Tensor] | None = None


@functools.cache
def _both_halves(frequencies: tuple[float, ...], device: torch.device) -> torch.Tensor:
    return upload(frequencies * 2, device)
