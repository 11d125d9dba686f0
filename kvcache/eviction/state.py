"""One sequence's scores, and the choice of the tokens that it keeps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch

from kvcache import kernels
from kvcache.eviction.policy import Policy
from kvcache.eviction.rule import PREFILL_CHUNK, Rule
from kvcache.quantization.codecs import MAX_DECODE_TOKENS
from kvcache.trees import is_in_place
from quant.transfers import upload

SCORE_DTYPE, LARGEST_SCORE = torch.float16, 6e4
# With a threshold, one eviction may keep this much more or less than its target.
LEEWAY = 0.25

# Tensors to be joined along their third axis, the tokens.
Pieces = tuple[torch.Tensor, ...]
# Takes an evicting layer's number and int32 slots `[heads, n]`, and gives keys `[heads, n, dim]`.
KeyReader = Callable[[int, torch.Tensor], torch.Tensor]


class KeptIndices(NamedTuple):
    """The arguments of `kernels.compact`, stacked over layers."""

    order: torch.Tensor
    kept: torch.Tensor
    tail: int


def queries_kept(policy: Policy) -> int:
    """How many queries are kept: the policy's window, plus a draft block for rollbacks."""
    return policy.query_window and policy.query_window + MAX_DECODE_TOKENS


@dataclass(frozen=True)
class EvictionState:
    """Immutable per-sequence eviction state; beams share it.

    Attributes:
        pinned: this many first tokens always stay.
        scored: the tokens before this position have left the recent window and been scored.
        seen: the sequence's length, evicted tokens included.
        scored_at: its length at the last eviction.
        features: for the tokens after `scored`, `[layers, heads, tokens, feature_size]`.
        queries: the latest ones, `[layers, query_heads, tokens, dim]`, if the policy reads any.
        ranks: `[layers, heads, survivors]`, the survivors' priorities, or their positions if the
            policy scores them again. With a threshold, survivors are never evicted and need none.
        survivors: how many scored tokens a head still has, on average.
    """

    policy: Policy
    rule: Rule
    pinned: int
    scored: int
    seen: int
    scored_at: int = 0
    features: Pieces = ()
    queries: Pieces = ()
    ranks: torch.Tensor | None = None
    memory: torch.Tensor | None = None
    survivors: float = 0

    @classmethod
    def start(cls, policy: Policy, rule: Rule) -> Self:
        return cls(policy, rule, rule.sinks, rule.sinks, 0)

    @property
    def tensors(self) -> list[torch.Tensor]:
        held = (*self.features, *self.queries, self.ranks, self.memory)
        return [x for x in held if x is not None]

    @property
    def is_due(self) -> bool:
        return self._window_start > self.scored

    @property
    def evicted(self) -> float:
        """How many tokens a head has lost, on average."""
        return self.scored - self.pinned - self.survivors

    @property
    def movable(self) -> int:
        """How many of a head's last tokens the next eviction may move."""
        return self.seen - self.scored + (0 if self.ranks is None else self.ranks.shape[2])

    @property
    def min_length(self) -> int:
        """The least length that it can be truncated to."""
        return self.scored + self._delay if self.evicted or self.memory is not None else 0

    def saved(self) -> dict[str, torch.Tensor]:
        """What `restored` takes."""
        numbers = [self.pinned, self.scored, self.seen, self.scored_at, self.survivors]
        found = {"ranks": self.ranks, "memory": self.memory}
        found["counts"] = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        for name, pieces in (("features", self.features), ("queries", self.queries)):
            found[name] = torch.cat(pieces, 2) if pieces else None
        return {name: x for name, x in found.items() if x is not None}

    def restored(self, saved: Mapping[str, torch.Tensor], device: torch.device) -> Self:
        *counts, survivors = saved["counts"].tolist()
        own = {name: x.to(device, copy=True) for name, x in saved.items()}
        features, queries = ((own[x],) if x in own else () for x in ("features", "queries"))
        pinned, scored, seen, scored_at = map(int, counts)
        tensors = (features, queries, own.get("ranks"), own.get("memory"))
        return type(self)(
            self.policy, self.rule, pinned, scored, seen, scored_at, *tensors, survivors
        )

    def extended(self, features: torch.Tensor, queries: torch.Tensor | None = None) -> Self:
        """Appends new tokens. `queries` covers the last `queries_kept` of them."""
        unpinned = features[:, :, max(0, self.pinned - self.seen) :]
        limit = queries_kept(self.policy)
        latest = () if queries is None else _last((*self.queries, queries), limit)
        seen = self.seen + features.shape[2]
        return replace(self, seen=seen, features=(*self.features, unpinned), queries=latest)

    def led_by(self, path: Sequence[int], count: int) -> Self:
        """Puts a path first among the `count` tokens of a tree, which it was last `extended` by."""
        if is_in_place(path):
            return self
        order = [*path, *range(len(path), count)]

        def reordered(pieces: Pieces) -> Pieces:
            if not pieces:
                return ()
            # Pinned tokens have no features.
            pinned = count - pieces[-1].shape[2]
            at = upload([index - pinned for index in order[pinned:]], pieces[-1].device, torch.long)
            return (*pieces[:-1], pieces[-1].index_select(2, at))

        return replace(self, features=reordered(self.features), queries=reordered(self.queries))

    def truncated(self, seen: int) -> Self:
        if seen < self.min_length:
            raise ValueError(
                f"cannot go back to {seen} tokens: eviction has passed them, "
                f"and allows no fewer than {self.min_length}"
            )
        features, queries = (_cut(x, self.seen - seen) for x in (self.features, self.queries))
        state = replace(self, seen=seen, features=features, queries=queries)
        if seen >= self.scored:
            return state
        count = max(0, seen - self.pinned)
        ranks = None if self.ranks is None else self.ranks[:, :, :count].clone()
        return replace(state, scored=self.pinned + count, features=(), ranks=ranks, survivors=count)

    def select(self, read_keys: KeyReader) -> tuple[Self, KeptIndices]:
        """Chooses among the tokens that had left the window at the last multiple of 64."""
        policy, rule, end = self.policy, self.rule, self._window_start
        features, count = torch.cat(self.features, 2), end - self.scored
        positions = torch.arange(self.scored, end, device=features.device, dtype=torch.int32)
        older, memory = () if self.ranks is None else (self.ranks,), None
        if policy.query_window:
            ranks = torch.cat((*older, positions.expand(*features.shape[:2], -1)), 2)
            scores = priorities = rounded(self._score_keys(ranks, read_keys))
        else:
            visible = features[:, :, : count + self._delay]
            scores, memory = policy.score(visible, self.memory, self._delay)
            scores = rounded(scores)
            ranks = priorities = torch.cat((*older, scores + policy.decay * positions), 2)

        state = replace(self, scored=end, scored_at=self.seen, memory=memory)
        state = replace(state, features=(features[:, :, count:].clone(),))
        if policy.has_threshold and rule.budget is None and not rule.is_equal:
            order, kept = kernels.select(scores.contiguous(), count, self._threshold(scores))
            state = replace(state, survivors=self.survivors + int(kept.sum()) / kept.numel())
        else:
            survivors = min(rule.room(end, self.pinned, 0), ranks.shape[2])
            order, kept = kernels.select(priorities.contiguous(), survivors)
            ranks = ranks.gather(2, order[..., :survivors].long())
            state = replace(state, ranks=ranks, survivors=survivors)
        return state, KeptIndices(order, kept, self.seen - end)

    @property
    def _window_start(self) -> int:
        return self.rule.window_start(self.seen)

    @property
    def _delay(self) -> int:
        return self.policy.delay(self.rule.window)

    def _score_keys(self, positions: torch.Tensor, read_keys: KeyReader) -> torch.Tensor:
        """The scores of the candidates at `positions` `[layers, heads, n]`, in that order."""
        # Only the queries of tokens that no eviction has touched line up with the last keys.
        latest = min(self.policy.query_window, self.seen - self.scored)
        queries, held = torch.cat(self.queries, 2)[:, :, -latest:], self.pinned + self.movable
        return score_cached(self.policy, queries, positions, self.pinned, held, read_keys)

    def _threshold(self, scores: torch.Tensor) -> float:
        """The score threshold, adjusted so that each chunk corrects the kept fraction so far."""
        keep = self.rule.keep or 0.0
        share = keep + (keep * (self.scored - self.pinned) - self.survivors) / PREFILL_CHUNK
        if not 0 < share < 1:
            return -torch.inf if share >= 1 else torch.inf
        levels = 1 - np.minimum(1, share * np.array([1 + LEEWAY, 1, 1 - LEEWAY]))
        low, threshold, high = np.quantile(scores.cpu().numpy(), levels)
        if self.policy.quantiles is not None:
            threshold = np.quantile(self.policy.quantiles.numpy(), levels[1]).clip(low, high)
        return float(np.float32(threshold))


def score_cached(
    policy: Policy,
    queries: torch.Tensor,
    positions: torch.Tensor,
    pinned: int,
    held: int,
    read_keys: KeyReader,
) -> torch.Tensor:
    """The scores `[layers, heads, n]` of the n tokens after the `pinned`, in heads of `held`.

    Args:
        queries: `[layers, query_heads, latest, dim]`.
        positions: `[layers, heads, n]`, where those tokens were in the text.
    """
    _, heads, count = positions.shape
    candidates, queries = slice(pinned, pinned + count), queries.unflatten(1, (heads, -1))
    scores = torch.empty_like(positions, dtype=torch.float32)
    for layer, by_position in enumerate(positions.argsort()):
        slots = torch.arange(held, device=positions.device, dtype=torch.int32).repeat(heads, 1)
        slots[:, candidates] = pinned + by_position
        found = policy.score_keys(queries[layer].float(), read_keys(layer, slots))
        scores[layer].scatter_(1, by_position, found[:, candidates])
    return scores


def rounded(scores: torch.Tensor) -> torch.Tensor:
    # In the first layer a repeated token scores the same. Rounding makes that a true tie, where
    # the last bits would let the batch's shape decide. Adding zero turns minus zero into zero.
    scores = scores.nan_to_num(LARGEST_SCORE).clamp(-LARGEST_SCORE, LARGEST_SCORE)
    return scores.to(SCORE_DTYPE).float() + 0.0


def _last(pieces: Pieces, tokens: int) -> Pieces:
    """The fewest last pieces that hold this many tokens."""
    first = len(pieces)
    while first and tokens > 0:
        first -= 1
        tokens -= pieces[first].shape[2]
    return pieces[first:]


def _cut(pieces: Pieces, tokens: int) -> Pieces:
    """Drops the last `tokens` tokens."""
    kept = list(pieces)
    while tokens > 0 and kept:
        last = kept.pop()
        if (tokens := tokens - last.shape[2]) < 0:
            # A view would hold on to all the rejected drafts.
            kept.append(last[:, :, :-tokens].clone())
    return tuple(kept)
