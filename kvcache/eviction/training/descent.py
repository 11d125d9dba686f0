"""The training loop that both learned policies use."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

WARM_UP_SHARE = 0.05

Batch = TypeVar("Batch")
Weights = dict[str, torch.Tensor]


@torch.enable_grad()
def descend(
    start: Weights,
    loss: Callable[[Weights, Batch], torch.Tensor],
    batches: Sequence[Batch],
    rate: float,
    decay: float,
    device: torch.device,
    on_step: Callable[[int, int], object],
) -> Weights:
    """AdamW with a cosine schedule. Biases do not decay."""
    weights = {name: x.to(device, copy=True).requires_grad_() for name, x in start.items()}
    groups = [
        {"params": [x], "weight_decay": 0 if name.endswith("bias") else decay}
        for name, x in weights.items()
    ]
    # The loss is a mean over all heads, so each one's gradient is far below the usual epsilon.
    optimizer = torch.optim.AdamW(groups, eps=1e-12, fused=True)
    for step, batch in enumerate(batches):
        done = (step + 0.5) / len(batches)
        for group in optimizer.param_groups:
            group["lr"] = rate * min(1, done / WARM_UP_SHARE) * (1 + math.cos(math.pi * done)) / 2
        loss(weights, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        on_step(step + 1, len(batches))
    if not all(x.isfinite().all() for x in weights.values()):
        raise ValueError("the scorer's training diverged")
    return {name: x.detach() for name, x in weights.items()}
