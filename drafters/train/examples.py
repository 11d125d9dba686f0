"""Training examples: the target's answers, with its aux hidden states and top logits."""

from typing import NamedTuple

import torch

TEACHER_TOKENS = 8


class Example(NamedTuple):
    """A prompt and its answer, as the exact ids that the target read and wrote.

    Attributes:
        tokens: `[n]`.
        features: `[n - 1, aux_layers, hidden]`. The target never ran on the last token.
        teacher_ids: `[answer, k]`, the target's top k tokens at each answer position.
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


def top_logits(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`topk` of `[rows, vocabulary]`. On a CPU it is quicker to find the best chunks first."""
    chunk = 64
    if logits.shape[1] % chunk or logits.shape[1] < chunk * TEACHER_TOKENS:
        return logits.topk(TEACHER_TOKENS)
    chunks = logits.unflatten(1, (-1, chunk)).amax(2).topk(TEACHER_TOKENS).indices
    ids = (chunks[:, :, None] * chunk + torch.arange(chunk, device=chunks.device)).flatten(1)
    scores, indices = logits.gather(1, ids).topk(TEACHER_TOKENS)
    return scores, ids.gather(1, indices)
