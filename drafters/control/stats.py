"""Speculative decoding statistics."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

SHORT_CONTEXT = 256


@dataclass
class DraftStats:
    """A round is one row's share of one decode pass.

    Attributes:
        rounds_at, tokens_at: rounds and the tokens that they wrote, bonus tokens included, by
            the context's length, rounded up to a power of two.
        verified, accepted: drafted tokens, by their source and their depth, from 0.
        model_passes: the passes over all the model's layers that drafting took.
    """

    rounds_at: Counter[int] = field(default_factory=Counter)
    tokens_at: Counter[int] = field(default_factory=Counter)
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0
    verified: Counter[tuple[str, int]] = field(default_factory=Counter)
    accepted: Counter[tuple[str, int]] = field(default_factory=Counter)
    model_passes: int = 0

    @property
    def rounds(self) -> int:
        return self.rounds_at.total()

    @property
    def tokens(self) -> int:
        return self.tokens_at.total()

    def count(self, context: int, drafted: Sequence[tuple[str, int]], path: Sequence[int]) -> None:
        """`drafted` has each token's source and depth, and `path` the block's accepted slots."""
        length = max(SHORT_CONTEXT, 1 << (context - 1).bit_length())
        self.rounds_at[length] += 1
        self.tokens_at[length] += len(path)
        for key in drafted:
            self.verified[key] += 1
        for slot in path[1:]:
            self.accepted[drafted[slot - 1]] += 1

    def __add__(self, other: "DraftStats") -> "DraftStats":
        return DraftStats(**{name: value + vars(other)[name] for name, value in vars(self).items()})
