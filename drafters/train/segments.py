"""AdaMTP's segments (arXiv 2608.00434): runs of tokens between jumps of the model's entropy.

What lies past a jump cannot be foreseen, so a slot is not trained on it. The entropy is that of
the stored top logits.
"""

from collections.abc import Sequence

import torch

from drafters.train.examples import Example

MEASURED_EXAMPLES = 256


def rises(example: Example) -> torch.Tensor:
    """`[answer]`: how far each token's entropy lies above that of the token before it."""
    entropies = torch.special.entr(example.teacher_logits.float().softmax(1)).sum(1)
    return entropies.diff(prepend=entropies[:1])


def jump_for(examples: Sequence[Example], length: int) -> float:
    """The rise that starts a segment, if they are to have this mean `length`."""
    found = torch.cat([rises(example) for example in examples[:MEASURED_EXAMPLES]])
    return float(found.kthvalue(max(1, len(found) - len(found) // length)).values)


def in_segment(example: Example, anchors: torch.Tensor, drafts: int, jump: float) -> torch.Tensor:
    """`[anchors, drafts]`: whether each token after one of the `anchors` is in its segment."""
    segments, first = (rises(example) > jump).cumsum(0), anchors[:, None] - example.prompt_length
    later = (first + torch.arange(1, drafts + 1, device=first.device)).clamp(max=len(segments) - 1)
    return segments[later] == segments[first]
