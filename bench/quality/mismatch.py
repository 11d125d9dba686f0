"""How far a sampler on a packed cache is from the trained policy (KV4-RL, arXiv 2610.14448)."""

from dataclasses import dataclass

import torch

# A trainer weights a token's loss by the ratio of the two probabilities, up to this cap.
RATIO_CAP = 2.0


@dataclass(frozen=True)
class Mismatch:
    """Gaps are |Δ log p| of the sampled tokens; `truncated` is the share above the ratio's cap."""

    mean_gap: float
    p99_gap: float
    truncated: float


def sampler_mismatch(sampler: torch.Tensor, trainer: torch.Tensor) -> Mismatch:
    """Compares the log-probabilities `[tokens]` that the two gave to the same tokens."""
    log_ratios = (trainer - sampler).double()
    gaps = log_ratios.abs()
    truncated = (log_ratios.exp() > RATIO_CAP).double().mean()
    return Mismatch(float(gaps.mean()), float(gaps.quantile(0.99)), float(truncated))
