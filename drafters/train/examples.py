"""The target's answers with its features."""

from typing import NamedTuple

import torch

TEACHER_TOKENS = 8


class Example(NamedTuple):
    """A prompt and its answer, as the very ids that the target read and wrote.

    Attributes:
        tokens: `[n]`.
        features: `[n - 1, aux_layers, hidden]`. The target never ran on the last token.
        teacher_ids: `[answer, k]`, the likeliest tokens in the place of each answer token.
        teacher_logits: `[answer, k]`.
    """

    tokens: torch.Tensor
    features: torch.Tensor
    teacher_ids: torch.Tensor
    teacher_logits: torch.Tensor

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) - len(self.teacher_ids)

    @property
    def anchors(self) -> range:
        """The positions that a round can start from: all of the answer but its last token."""
        return range(self.prompt_length, len(self.tokens) - 1)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self)

    def to(self, device: torch.device) -> "Example":
        return Example(*(tensor.to(device) for tensor in self))


def teacher_of(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`topk` of `[rows, vocabulary]`. On a CPU it is quicker to find the best runs first."""
    run = 64
    if logits.shape[1] % run or logits.shape[1] < run * TEACHER_TOKENS:
        return logits.topk(TEACHER_TOKENS)
    runs = logits.unflatten(1, (-1, run)).amax(2).topk(TEACHER_TOKENS).indices
    ids = (runs[:, :, None] * run + torch.arange(run, device=runs.device)).flatten(1)
    scores, places = logits.gather(1, ids).topk(TEACHER_TOKENS)
    return scores, ids.gather(1, places)
