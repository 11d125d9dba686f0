"""Records a running request's verified tokens as training examples."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from drafters.train.examples import TEACHER_TOKENS, Example

# A long answer is split into parts, each with this many tokens of context.
CONTEXT_TOKENS, PART_TOKENS = 512, 512
LONGEST_BLOCK = 32
_CAPACITY = CONTEXT_TOKENS + PART_TOKENS + LONGEST_BLOCK


class Transcript(NamedTuple):
    """`failed` `[anchors]` marks the tokens of the rounds whose draft was rejected."""

    example: Example
    failed: torch.Tensor
    is_held_out: bool


def row_bytes(aux_layers: int, hidden: int) -> int:
    """The most bytes that one recorded request, or one transcript of it, holds."""
    return _CAPACITY * (2 * aux_layers * hidden + 8 * TEACHER_TOKENS + 16)


class Row:
    """One request's latest tokens. It copies its inputs, and keeps no view of them."""

    _tokens: list[int]
    _failed: list[bool]
    _features: torch.Tensor

    def __init__(
        self,
        aux_layers: int,
        hidden: int,
        is_held_out: bool,
        emit: Callable[[Transcript], None],
    ) -> None:
        self._size, self._is_held_out = (aux_layers, hidden), is_held_out
        self._emit = emit
        self.end = self._next = 0
        self._start_part([], None)

    @property
    def features(self) -> torch.Tensor:
        """`[tokens, aux_layers, hidden]`, for the positions just before `end`."""
        return self._features[: len(self._tokens)]

    def read(self, start: int, tokens: Sequence[int], features: torch.Tensor) -> None:
        """Records a chunk of the prompt, with its `features` `[tokens, aux_layers, hidden]`."""
        new = min(len(tokens), CONTEXT_TOKENS)
        kept = min(len(self._tokens), CONTEXT_TOKENS - new) if start == self.end else 0
        first = len(self._tokens) - kept
        self._features[:kept] = self.features[first:].clone()
        self._features[kept : kept + new] = features[-new:]
        self._tokens = [*self._tokens[first:], *tokens[-new:]]
        self.end = start + len(tokens)

    def write(
        self,
        anchor: int,
        written: Sequence[int],
        is_rejected: bool,
        features: torch.Tensor,
        teacher: tuple[torch.Tensor, torch.Tensor],
    ) -> None:
        """Records one round.

        Args:
            features: `[written, aux_layers, hidden]`, of the anchor and the accepted drafts.
            teacher: the top logits at those positions and their ids, each `[written, k]`.
        """
        at, anchors, count = len(self._tokens), len(self._failed), len(written)
        self._features[at : at + count] = features
        if not anchors:
            self._teacher_ids[0] = anchor
        rows = slice(1 + anchors, 1 + anchors + count)
        self._teacher_logits[rows], self._teacher_ids[rows] = teacher
        self._tokens += (anchor, *written[:-1])
        self._failed += [is_rejected] * count
        self.end, self._next = self.end + count, written[-1]
        if len(self._failed) >= PART_TOKENS:
            self.close(self.end + 1)
            self._start_part(self._tokens[-CONTEXT_TOKENS:], self.features[-CONTEXT_TOKENS:])

    def close(self, length: int) -> None:
        """Emits a transcript, cut at `length` since the last block may run past the end."""
        extra = max(0, self.end + 1 - length)
        if (anchors := len(self._failed) - extra) > 0:
            tokens = torch.tensor([*self._tokens, self._next][: len(self._tokens) + 1 - extra])
            teacher = (self._teacher_ids[: anchors + 1], self._teacher_logits[: anchors + 1])
            example = Example(tokens, self._features[: len(tokens) - 1], *teacher)
            failed = torch.tensor(self._failed[:anchors])
            self._emit(Transcript(example, failed, self._is_held_out))

    def _start_part(self, tokens: list[int], features: torch.Tensor | None) -> None:
        self._tokens, self._failed = tokens, []
        self._features = torch.empty(_CAPACITY, *self._size, dtype=torch.bfloat16)
        if features is not None:
            self._features[: len(tokens)] = features
        # The first anchor is never drafted, so its teacher row holds only the token itself.
        size = (1 + PART_TOKENS + LONGEST_BLOCK, TEACHER_TOKENS)
        self._teacher_ids = torch.zeros(size, dtype=torch.int32)
        self._teacher_logits = torch.zeros(size, dtype=torch.float32)
