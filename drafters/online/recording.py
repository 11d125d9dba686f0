"""Follows a running request, and turns what the target has verified into examples."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from drafters.train.examples import TEACHER_TOKENS, Example

# A long answer is handed over in parts, each with this many of the tokens before it.
CONTEXT_TOKENS, PART_TOKENS = 512, 512
LONGEST_BLOCK = 32
_ROOM = CONTEXT_TOKENS + PART_TOKENS + LONGEST_BLOCK


class Transcript(NamedTuple):
    """`failed` `[anchors]` marks the tokens of the rounds whose draft was refused."""

    example: Example
    failed: torch.Tensor
    is_held_out: bool


def row_bytes(aux_layers: int, hidden: int) -> int:
    """The most that one recorded request, or one transcript of it, holds."""
    return _ROOM * (2 * aux_layers * hidden + 8 * TEACHER_TOKENS + 16)


class Row:
    """One request's latest tokens. It holds no view of what it is shown."""

    _tokens: list[int]
    _failed: list[bool]
    _features: torch.Tensor

    def __init__(
        self,
        aux_layers: int,
        hidden: int,
        is_held_out: bool,
        hand_over: Callable[[Transcript], None],
    ) -> None:
        self._size, self._is_held_out = (aux_layers, hidden), is_held_out
        self._hand_over = hand_over
        self.end = self._next = 0
        self._start_part([], None)

    @property
    def features(self) -> torch.Tensor:
        """`[tokens, aux_layers, hidden]`, for the positions just before `end`."""
        return self._features[: len(self._tokens)]

    def read(self, start: int, tokens: Sequence[int], features: torch.Tensor) -> None:
        """Takes a piece of the prompt, with its `[tokens, aux_layers, hidden]`."""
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
        is_refused: bool,
        features: torch.Tensor,
        teacher: tuple[torch.Tensor, torch.Tensor],
    ) -> None:
        """Takes one round.

        Args:
            features: `[written, aux_layers, hidden]`, of the anchor and the accepted drafts.
            teacher: the largest logits that those gave and their ids, each `[written, k]`.
        """
        at, anchors, count = len(self._tokens), len(self._failed), len(written)
        self._features[at : at + count] = features
        if not anchors:
            self._teacher_ids[0] = anchor
        places = slice(1 + anchors, 1 + anchors + count)
        self._teacher_logits[places], self._teacher_ids[places] = teacher
        self._tokens += (anchor, *written[:-1])
        self._failed += [is_refused] * count
        self.end, self._next = self.end + count, written[-1]
        if len(self._failed) >= PART_TOKENS:
            self.close(self.end + 1)
            self._start_part(self._tokens[-CONTEXT_TOKENS:], self.features[-CONTEXT_TOKENS:])

    def close(self, length: int) -> None:
        """Hands over the sequence's first `length` tokens, since a block may run past its end."""
        extra = max(0, self.end + 1 - length)
        if (anchors := len(self._failed) - extra) > 0:
            tokens = torch.tensor([*self._tokens, self._next][: len(self._tokens) + 1 - extra])
            teacher = (self._teacher_ids[: anchors + 1], self._teacher_logits[: anchors + 1])
            example = Example(tokens, self._features[: len(tokens) - 1], *teacher)
            failed = torch.tensor(self._failed[:anchors])
            self._hand_over(Transcript(example, failed, self._is_held_out))

    def _start_part(self, tokens: list[int], features: torch.Tensor | None) -> None:
        self._tokens, self._failed = tokens, []
        self._features = torch.empty(_ROOM, *self._size, dtype=torch.bfloat16)
        if features is not None:
            self._features[: len(tokens)] = features
        # No draft is ever made for the first anchor, so it stands as its own teacher.
        size = (1 + PART_TOKENS + LONGEST_BLOCK, TEACHER_TOKENS)
        self._teacher_ids = torch.zeros(size, dtype=torch.int32)
        self._teacher_logits = torch.zeros(size, dtype=torch.float32)
