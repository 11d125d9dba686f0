"""Fits KVzap's surrogates to KVzip+ scores, for all layers at once."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from kvcache.eviction.policies.kvzap import KVzap
from kvcache.eviction.policy import Tokens
from kvcache.eviction.training.descent import descend

# As published: the ridge penalty, and the hidden size over the MLP's width.
RIDGE, NARROWING = 1.0, 8
EPOCHS, BATCH, RATE, DECAY = 8, 256, 3e-3, 0.1


def fit(
    inputs: torch.Tensor,
    targets: torch.Tensor,
    is_deep: bool,
    device: torch.device,
    on_step: Callable[[int, int], object],
) -> KVzap:
    """`inputs` is `[layers, tokens, hidden]`, and `targets` `[layers, tokens, heads]`."""
    if is_deep:
        return _fit_mlp(inputs, targets, device, on_step)
    return _fit_linear(inputs, targets, device)


def _fit_linear(inputs: torch.Tensor, targets: torch.Tensor, device: torch.device) -> KVzap:
    solutions = []
    for layer in zip(inputs, targets, strict=True):
        x, y = (own.to(device, torch.float32, copy=True) for own in layer)
        mean = x.mean(0)
        x -= mean
        moment = (x.T @ x).double() + RIDGE * torch.eye(len(mean), device=device)
        weight = torch.linalg.solve(moment, (x.T @ (y - y.mean(0))).double()).T.float()
        solutions.append((weight.cpu(), (y.mean(0) - weight @ mean).cpu()))
    last, bias = map(torch.stack, zip(*solutions, strict=True))
    return KVzap({"last": last, "last_bias": bias})


def _fit_mlp(
    inputs: torch.Tensor,
    targets: torch.Tensor,
    device: torch.device,
    on_step: Callable[[int, int], object],
) -> KVzap:
    (layers, count, hidden), heads = inputs.shape, targets.shape[2]
    sample = inputs[:, torch.randperm(count)[:2048]].to(device).float()
    # A few channels are far larger than the rest, and would take all of the learning.
    mean, spread = sample.mean(1, keepdim=True), sample.std(1, keepdim=True).clamp(min=1e-6)
    width = max(8, hidden // NARROWING)
    start = {
        "first": torch.randn(layers, 1, width, hidden) / hidden**0.5 / 2,
        "first_bias": torch.zeros(layers, 1, width),
        "last": torch.zeros(layers, heads, width),
        "last_bias": targets.mean(1),
    }

    def loss(weights: dict[str, torch.Tensor], chosen: torch.Tensor) -> torch.Tensor:
        x = (inputs[:, chosen].to(device) - mean).div_(spread)
        guess = KVzap(weights).note(Tokens(x, x, x))[..., 0]
        return F.mse_loss(guess, targets[:, chosen].mT.to(device))

    batches = [part for _ in range(EPOCHS) for part in torch.randperm(count).split(BATCH)]
    weights = descend(start, loss, batches, RATE, DECAY, device, on_step)
    weights["first"] /= spread[:, None]
    weights["first_bias"] -= (weights["first"] * mean[:, None]).sum(-1)
    return KVzap(weights).to(torch.device("cpu"))
