"""One sequence's scores, and the decisions that follow from them. Both hosts use it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from kvcache import kernels
from kvcache.eviction.policy import Policy
from kvcache.eviction.rule import EVICT_EVERY, PREFILL_CHUNK, Rule
from kvcache.quantization.codecs import MAX_DECODE_TOKENS

SCORE_DTYPE, LARGEST_SCORE = torch.float16, 6e4
# By how much of their share the tokens that are judged together may miss it.
LEEWAY = 0.25


class KeptIndices(NamedTuple):
    """The arguments of `kernels.compact`, with all layers on a first axis."""

    order: torch.Tensor
    kept: torch.Tensor
    tail: int


@dataclass(frozen=True)
class EvictionState:
    """It is never changed, so beams share it.

    Attributes:
        pinned: this many first tokens always stay.
        judged: the tokens before this position have left the window, and have had their score.
        judged_at: how many tokens it had seen when it last judged any.
        notes: those of all later tokens, in pieces `[layers, heads, tokens, feature_size]`.
        priorities: `[layers, heads, survivors]`, unless a threshold decides once and for all.
        survivors: how many judged tokens a head still has, on average.
        prompt: a length whose share may be held from the start.
    """

    policy: Policy
    rule: Rule
    pinned: int
    judged: int
    seen: int
    notes: tuple[torch.Tensor, ...] = ()
    priorities: torch.Tensor | None = None
    memory: torch.Tensor | None = None
    survivors: float = 0
    prompt: int = 0
    judged_at: int = 0

    @classmethod
    def start(cls, policy: Policy, rule: Rule, shared: int = 0, prompt: int = 0) -> "EvictionState":
        """For a `prompt` whose first `shared` tokens lie in pages that it must not change.

        Those would take all of an early share, so it then has the whole prompt's at once.
        """
        pinned = max(rule.sinks, shared)
        return cls(policy, rule, pinned, pinned, shared, prompt=prompt if shared else 0)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [x for x in (*self.notes, self.priorities, self.memory) if x is not None]

    @property
    def is_due(self) -> bool:
        return self._window_start > self.judged

    @property
    def shortest(self) -> int:
        """The least length that it can go back to."""
        is_whole = self.survivors == self.judged - self.pinned and self.memory is None
        return 0 if is_whole else self.judged + self._delay

    def extended(self, notes: torch.Tensor) -> "EvictionState":
        """With new tokens, whose `notes` are `[layers, heads, tokens, feature_size]`."""
        unpinned = notes[:, :, max(0, self.pinned - self.seen) :]
        return replace(self, seen=self.seen + notes.shape[2], notes=(*self.notes, unpinned))

    def truncated(self, seen: int) -> "EvictionState":
        if seen < self.shortest:
            raise ValueError(
                f"cannot go back to {seen} tokens: eviction has passed them, "
                f"and allows no fewer than {self.shortest}"
            )
        if seen < self.judged:
            count = max(0, seen - self.pinned)
            scored = None if self.priorities is None else self.priorities[:, :, :count].clone()
            judged = self.pinned + count
            return replace(
                self, judged=judged, seen=seen, notes=(), priorities=scored, survivors=count
            )
        pieces, extra = list(self.notes), self.seen - seen
        while extra > 0 and pieces:
            last = pieces.pop()
            if (extra := extra - last.shape[2]) < 0:
                # A view would hold on to the notes of all the rejected drafts.
                pieces.append(last[:, :, :-extra].clone())
        return replace(self, seen=seen, notes=tuple(pieces))

    def judge(self) -> tuple["EvictionState", KeptIndices]:
        """Scores the tokens that had left the window at the last multiple of `EVICT_EVERY`."""
        end, notes = self._window_start, torch.cat(self.notes, 2)
        count = end - self.judged
        scores, memory = self.policy.score(
            notes[:, :, : count + self._delay], self.memory, self._delay
        )
        # In the first layer a repeated token scores the same. Rounding makes that a true tie, where
        # the last bits would let the batch's shape decide. Adding zero turns minus zero into zero.
        scores = scores.nan_to_num(LARGEST_SCORE).clamp(-LARGEST_SCORE, LARGEST_SCORE)
        scores = scores.to(SCORE_DTYPE).float() + 0.0
        priorities = None
        if self.policy.has_threshold and self.rule.budget is None and not self.rule.is_equal:
            order, kept = kernels.select(scores.contiguous(), count, self._threshold(scores))
            survivors = self.survivors + int(kept.sum()) / kept.numel()
        else:
            positions = torch.arange(self.judged, end, device=scores.device)
            older = () if self.priorities is None else (self.priorities,)
            priorities = torch.cat((*older, scores + self.policy.decay * positions), 2).contiguous()
            room = self.rule.held_at(max(self.prompt, end + self.rule.window))
            room -= self.rule.window + self.pinned
            survivors = min(max(0, room), priorities.shape[2])
            order, kept = kernels.select(priorities, survivors)
            priorities = priorities.gather(2, order[..., :survivors].long())
        pending = (notes[:, :, count:].clone(),)
        after = replace(
            self,
            judged=end,
            judged_at=self.seen,
            notes=pending,
            priorities=priorities,
            memory=memory,
            survivors=survivors,
        )
        return after, KeptIndices(order, kept, self.seen - end)

    @property
    def _window_start(self) -> int:
        return self.seen - self.seen % EVICT_EVERY - self.rule.window

    @property
    def _delay(self) -> int:
        return delay_of(self.policy, self.rule.window)

    def _threshold(self, scores: torch.Tensor) -> float:
        """A text may score higher or lower than the typical one, which the next chunk makes up."""
        keep = self.rule.keep or 0.0
        share = keep + (keep * (self.judged - self.pinned) - self.survivors) / PREFILL_CHUNK
        if not 0 < share < 1:
            return -torch.inf if share >= 1 else torch.inf
        levels = 1 - np.minimum(1, share * np.array([1 + LEEWAY, 1, 1 - LEEWAY]))
        low, threshold, high = np.quantile(scores.cpu().numpy(), levels)
        if self.policy.quantiles is not None:
            threshold = np.quantile(self.policy.quantiles.numpy(), levels[1]).clip(low, high)
        return float(np.float32(threshold))


def delay_of(policy: Policy, window: int) -> int:
    """A memory stays a draft block behind, so that no rollback has to undo it."""
    return max(0, window - MAX_DECODE_TOKENS) * policy.has_memory
