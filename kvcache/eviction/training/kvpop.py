"""Fits KVpop's scorers with its keep-or-drop loss, for all heads at once."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from kvcache.eviction.policies.kvpop import CELL, DelayedKVpop, KVpop
from kvcache.eviction.policy import Tokens
from kvcache.eviction.rule import EVICT_EVERY, Rule
from kvcache.eviction.state import delay_of
from kvcache.eviction.training.descent import Weights, descend

WIDTH, MIX_WIDTH = 64, 16
EPOCHS, RATE, DECAY = 12, 1e-2, 0.1
# Each token is judged at a share drawn from this range, so that one scorer serves any budget.
SHARES = (0.05, 0.4)
# The mean attention of fewer future queries than this is mostly noise.
FEWEST_QUERIES = 64
SCALE_EXAMPLES = 32


class Example(NamedTuple):
    """`keys` and `values`: `[layers, tokens, heads, dim]`. `scores`: `[layers, heads, tokens]`."""

    keys: torch.Tensor
    values: torch.Tensor
    scores: torch.Tensor


def cut_offs(priorities: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    """For each token after the first `EVICT_EVERY`, the older one that it must beat to be kept.

    Args:
        priorities: `[..., tokens]`.
        shares: `[tokens]`, how many of the older tokens are kept.

    Returns:
        Places `[..., tokens - EVICT_EVERY]`.
    """
    rivals = []
    for start in range(EVICT_EVERY, priorities.shape[-1], EVICT_EVERY):
        ranks = (shares[start : start + EVICT_EVERY] * start).long()
        rivals.append(priorities[..., :start].topk(int(ranks.max()) + 1).indices[..., ranks])
    return torch.cat(rivals, -1)


def keep_or_drop_loss(
    guessed: torch.Tensor, wanted: torch.Tensor, rivals: torch.Tensor
) -> torch.Tensor:
    """For priorities `[..., tokens]` and their `cut_offs`. Both labels weigh the same in a head."""
    is_kept = wanted[..., EVICT_EVERY:] > wanted.gather(-1, rivals)
    margins = guessed[..., EVICT_EVERY:] - guessed.gather(-1, rivals)
    share = is_kept.float().mean(-1, keepdim=True).clamp(0.01, 0.99)
    weights = torch.where(is_kept, 1 / share, 1 / (1 - share)) / 2
    return (weights * F.softplus(torch.where(is_kept, -margins, margins))).mean()


def fit(
    examples: Sequence[Example],
    rule: Rule,
    is_delayed: bool,
    device: torch.device,
    on_step: Callable[[int, int], object],
) -> KVpop:
    kind = DelayedKVpop if is_delayed else KVpop
    delay = delay_of(kind(), rule.window)
    few = examples[:SCALE_EXAMPLES]
    sample = torch.cat([torch.cat(own[:2], -1)[:, rule.sinks :: 16] for own in few], 1)
    sample = sample.to(device).float()
    mean, spread = sample.mean(1, keepdim=True), sample.std(1, keepdim=True).clamp(min=1e-6)

    def teacher(example: Example) -> tuple[torch.Tensor, torch.Tensor]:
        wanted = example.scores[..., rule.sinks : -rule.window - FEWEST_QUERIES].to(device)
        shares = torch.empty(wanted.shape[-1], device=device).uniform_(*SHARES)
        return wanted, cut_offs(wanted, shares)

    def loss(weights: Weights, index: int) -> torch.Tensor:
        (wanted, rivals), policy = teachers[index], kind(weights)
        own = slice(rule.sinks, rule.sinks + wanted.shape[-1] + delay)
        rows = torch.cat([part[:, own] for part in examples[index][:2]], -1).to(device)
        keys, values = (rows - mean).div_(spread).chunk(2, -1)
        guessed, _ = policy.score(policy.note(Tokens(keys, keys, values)), None, delay)
        return keep_or_drop_loss(guessed, wanted, rivals)

    teachers = [teacher(example) for example in examples]
    order = [index for _ in range(EPOCHS) for index in torch.randperm(len(examples)).tolist()]
    layers, _, heads, inputs = sample.shape
    start = _start(layers, heads, inputs, kind.feature_size, rule.window)
    weights = descend(start, loss, order, RATE, DECAY, device, on_step)
    weights["first"] /= spread[:, 0, ..., None]
    weights["first_bias"] -= mean.transpose(1, 2) @ weights["first"]
    return kind(weights).to(torch.device("cpu"))


def _start(layers: int, heads: int, inputs: int, outputs: int, window: int) -> Weights:
    def drawn(rows: int, columns: int) -> torch.Tensor:
        return torch.randn(layers, heads, rows, columns) / rows**0.5 / 2

    weights = {
        "first": drawn(inputs, WIDTH),
        "first_bias": torch.zeros(layers, heads, 1, WIDTH),
        "last": drawn(WIDTH, outputs),
        "last_bias": torch.zeros(layers, heads, 1, outputs),
    }
    weights["last"][..., 0] = 0
    if outputs > 1:
        # The memory starts out by forgetting over about one window.
        weights["last_bias"][..., -1] = torch.tensor(window + 1.0).log()
        weights |= {"mix": drawn(2 * CELL, MIX_WIDTH), "out": drawn(MIX_WIDTH, 1)}
    return weights
