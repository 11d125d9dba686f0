"""Fits the routers to a model's hidden states.

TIDE labels a state by its cosine to the last one, and reads it through the final norm as it is.
Here a linear lens first predicts the last state (as in Belrose et al., arXiv 2303.08112), and the
label is what matters: whether that gives the model's own token.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

from drafters.self_drafting.tide.exits import EPS

# TIDE's sizes: a router after every fourth layer, from the eighth on.
EVERY, FIRST, WIDTH = 4, 8, 128
RIDGE = 1e-3
CHUNK, BATCH, EPOCHS, LEAST_STEPS, RATE = 2048, 256, 3, 1000, 2e-3
# A router's `reach` is passed by this share of the tokens.
REACH_SHARE = 0.005


def layer_ids_for(depth: int) -> tuple[int, ...]:
    """A shallow model gets one in its middle."""
    return tuple(range(FIRST - 1, depth - 1, EVERY)) or (depth // 2 - 1,)


def fit(
    states: torch.Tensor,
    lasts: torch.Tensor,
    tokens: torch.Tensor,
    predict: Callable[[torch.Tensor], torch.Tensor],
) -> dict[str, torch.Tensor]:
    """One router's tensors. The inputs may be mapped from disk, and are read in chunks.

    Args:
        states, lasts: `[n, hidden]`, the outputs of its layer and of the last one.
        tokens: `[n]`, the model's best for each, on the device to compute on.
        predict: gives the best tokens `[m]` for the last layer's outputs `[m, hidden]`.
    """
    device, hidden = tokens.device, states.shape[1]
    with torch.no_grad():
        lens = _lens(states, lasts, device)
        found = [predict(_inputs(part, device) @ lens) for part in states.split(CHUNK)]
    labels = (torch.cat(found) == tokens).float()
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        down, up = nn.Linear(hidden, WIDTH).to(device), nn.Linear(WIDTH, 1).to(device)
    router = nn.Sequential(down, nn.SiLU(), up)
    steps, generator = max(LEAST_STEPS, EPOCHS * len(states) // BATCH), torch.Generator()
    optimizer = torch.optim.AdamW(router.parameters(), RATE, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in range(steps):
        at = torch.randint(len(states), (BATCH,), generator=generator)
        odds = router(_inputs(states[at], device)[:, :-1])[:, 0]
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(odds, labels[at.to(device)]).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        odds = torch.cat([router(_inputs(part, device)[:, :-1]) for part in states.split(CHUNK)])
    reach = odds.flatten().topk(max(1, int(REACH_SHARE * len(odds)))).values[-1]
    matrices = {"down": down.weight, "up": up.weight, "lens": lens[:-1].T}
    others = {"down_bias": down.bias, "up_bias": up.bias, "lens_bias": lens[-1], "reach": reach}
    stored = {name: x.bfloat16() for name, x in matrices.items()} | others
    return {name: x.detach().cpu() for name, x in stored.items()}


def _inputs(states: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`[n, hidden + 1]`: `states` `[n, hidden]` at an RMS of 1, and a 1 for the bias."""
    scaled = F.rms_norm(states.to(device).float(), states.shape[1:], eps=EPS)
    return F.pad(scaled, (0, 1), value=1.0)


def _lens(states: torch.Tensor, lasts: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`[hidden + 1, hidden]`, by ridge regression toward the identity, and rounded as stored."""
    identity = torch.eye(states.shape[1] + 1, dtype=torch.float64, device=device)
    gram, cross = identity * RIDGE * len(states), identity[:, :-1] * RIDGE * len(states)
    for part, last in zip(states.split(CHUNK), lasts.split(CHUNK), strict=True):
        x = _inputs(part, device)
        gram += x.T @ x
        cross += x.T @ _inputs(last, device)[:, :-1]
    solved: torch.Tensor = torch.linalg.solve(gram, cross)
    return solved.bfloat16().float()
