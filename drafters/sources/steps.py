"""Drafts a token at a time, for networks that must run again for each."""

import time
from collections.abc import Callable, Mapping, Sequence

import torch

from drafters.base import RANKS, DeviceDrafts, Noise, Prices, Request, largest, ranked
from quant.transfers import upload

# Each token costs a step, so on a CPU a draft goes on only while that pays. One more adds this
# share of the draft's probability to what n-grams would have found (SmolLM2 135M for 1.7B).
STEP_GAIN = 0.35
# A draft that is surer than this is right far more often, and always goes on.
SURE_CHANCE = 0.95
# Two models agree on their likeliest token more often than its probability says.
SHARPNESS = 1.6

# Takes a slot, the rows that draft it, and their tokens of the slot before, `[rows]`, which are
# zeros at first. Gives float32 logits `[rows, vocabulary]`.
Step = Callable[[int, Sequence[int], torch.Tensor], torch.Tensor]


def draft_in_steps(
    requests: Mapping[int, Request],
    step: Step,
    most: int,
    vocabulary: int,
    device: torch.device,
    prices: Prices | None,
) -> DeviceDrafts:
    """Chains of up to `most` tokens, with their runners-up. It never waits for a GPU."""
    lengths = {row: min(most, request.limit) for row, request in requests.items()}
    slots, lines = max(lengths.values()), {row: line for line, row in enumerate(requests)}
    size = (len(requests), slots, min(RANKS, vocabulary))
    tokens = torch.zeros(size, dtype=torch.long, device=device)
    confidences = torch.zeros(size, device=device)
    for slot in range(slots):
        if not (active := [row for row in requests if slot < lengths[row]]):
            break
        started, at = time.perf_counter(), upload([lines[row] for row in active], device)
        scores = step(slot, active, tokens[at, slot - 1, 0])[:, None, :vocabulary]
        if noise := Noise.of([requests[row].from_slot(slot) for row in active], 1, device):
            scores = noise._replace(draws=noise.draws[..., :vocabulary]).perturb(scores, None, 0)
        columns, chances = ranked(scores * SHARPNESS, largest(scores), RANKS)
        tokens[at, slot], confidences[at, slot] = columns[:, 0], chances[:, 0]
        if tokens.is_cpu and prices:
            least = _least_chance(prices, (time.perf_counter() - started) / len(active))
            so_far = confidences[:, : slot + 1, 0].prod(1).tolist()
            lengths |= {row: slot + 1 for row in active if so_far[lines[row]] < least}
    return DeviceDrafts(lengths, tokens, confidences)


def _least_chance(prices: Prices, step_seconds: float) -> float:
    """The probability that a draft needs, for its next token to save more than it takes."""
    return min(SURE_CHANCE, (step_seconds + prices.verified) / max(1e-9, STEP_GAIN * prices.saved))
