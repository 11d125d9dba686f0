"""When tokens are evicted, and how many stay."""

from dataclasses import dataclass

from kvcache.quantization.codecs import PAGE_TOKENS, pages_for

# A sequence evicts whenever its length reaches a multiple of this.
EVICT_EVERY = PAGE_TOKENS
# A prompt is read in chunks that end at multiples of this, and evicts after each.
PREFILL_CHUNK = 512


@dataclass(frozen=True)
class Rule:
    """The first `sinks` tokens and the latest `window` always stay.

    Attributes:
        keep: the fraction of the other tokens that is kept, unless there is a `budget`.
        budget: how many tokens a head holds in all, right after an eviction.
        is_equal: whether all heads keep equally many, whatever the policy.
    """

    sinks: int
    window: int
    keep: float | None = None
    budget: int | None = None
    is_equal: bool = False

    def budget_at(self, seen: int) -> int:
        """With equal heads, the most tokens that stay after an eviction at this length."""
        if self.budget is not None:
            return self.budget
        protected = self.sinks + self.window
        wanted = protected + int((self.keep or 0) * max(0, seen - protected))
        return max(pages_for(protected), wanted // PAGE_TOKENS) * PAGE_TOKENS

    def window_start(self, seen: int) -> int:
        """The tokens before this position had left the window when the last eviction was due."""
        return seen - seen % EVICT_EVERY - self.window

    def room(self, scored: int, pinned: int, prompt: int) -> int:
        """With equal heads, how many tokens from `pinned` to `scored` may stay.

        A `prompt` length gives an early chunk the whole prompt's budget.
        """
        return max(0, self.budget_at(max(prompt, scored + self.window)) - self.window - pinned)

    def peak_tokens(self, seen: int) -> int:
        """With equal heads, the most tokens that decoding up to this length ever holds."""
        return min(seen, self.budget_at(seen) + EVICT_EVERY)
