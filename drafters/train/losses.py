"""The training losses, and each slot's weight in them."""

import torch

from drafters.train.scoring import Scores

# A loss's name may contain these words. With none, it is decayed cross-entropy.
DISTILL, AUF, SEGMENTS = "distill", "auf", "segments"
# From a cold start AUF would train the first slot alone.
AUF_START = 0.15
# In distillation the true token keeps this weight, since a greedy draft must match it exactly.
LABEL_SHARE = 0.5


def loss_of(scores: Scores, kind: str, progress: float) -> torch.Tensor:
    """The weighted mean over all slots. `progress` is the share of the training that is done."""
    columns = torch.cat((scores.labels[..., None], scores.teacher_columns), 2).clamp(min=0)
    log_probs = scores.logits.log_softmax(2, dtype=torch.float32).gather(2, columns)
    losses = -log_probs[..., 0]
    if DISTILL in kind:
        teacher = scores.teacher_logits.masked_fill(scores.teacher_columns < 0, -1e9).softmax(2)
        losses = losses.lerp(-(teacher * log_probs[..., 1:]).sum(2), 1 - LABEL_SHARE)
    uses_auf = AUF in kind and progress >= AUF_START
    weights = until_failure(scores) if uses_auf else decay(scores.labels)
    weights = weights if scores.in_segment is None else weights * scores.in_segment
    return weighted_mean(losses, weights * (scores.labels >= 0))


def weighted_mean(losses: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """The mean of `losses` `[anchors, drafts]`, or 0 if all the weights are 0."""
    return (losses * weights).sum() / weights.sum().clamp(min=1e-9)


def decay(labels: torch.Tensor) -> torch.Tensor:
    """DFlash's weights `[drafts]` for `[anchors, drafts]`. They fall by e over half the block."""
    drafts = labels.shape[1]
    return torch.exp(-torch.arange(drafts, device=labels.device) / ((drafts + 1) / 2))


def until_failure(scores: Scores) -> torch.Tensor:
    """AUF (arXiv 2607.01893), `[anchors, drafts]`: 1 up to and including the first wrong slot."""
    is_right = scores.logits.detach().argmax(2) == scores.labels
    return torch.nn.functional.pad(is_right[:, :-1].float(), (1, 0), value=1).cumprod(1)
