"""FlashMap (arXiv 2610.24365): a flow map carries noise to a block of tokens, in a jump or two.

A block is a point x = (1 - s) * noise + s * onehot(tokens) over the draft vocabulary. Times are
given as clocks from 0 to 1, which are linear in the chance that x's largest entry is the token.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import nn

from drafters.dflash.blocks import Blocks
from drafters.dflash.shape import Shape, Tables
from drafters.methods.base import Choose, Guess, LossInputs, Method, guess
from quant.transfers import upload

WAVES = 8
WHOLE_JUMP_SHARE = 1 / 16


class FlashMap(Method):
    """The first stage learns to denoise. The second keeps that, and learns to jump."""

    PREFIX, IS_CAUSAL, MAX_PASSES, FREEZES_AT = "flow", False, 2, 0.7

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.input_proj = nn.Linear(shape.hidden, shape.hidden, bias=False)
        self.gate = nn.Parameter(torch.zeros(1))
        shifts = len(shape.layer_masks) * shape.hidden
        self.start_proj, self.span_proj = (nn.Linear(WAVES, shifts, bias=False) for _ in range(2))

    def begin_training(self, tables: Tables, is_fresh: bool) -> None:
        for parameter in self.parameters() if is_fresh else ():
            nn.init.zeros_(parameter)

    def loss(self, blocks: Blocks, inputs: LossInputs) -> torch.Tensor:
        count = len(blocks.anchors)
        start = end = inputs.uniform(count, 1, 1)
        assert self.FREEZES_AT
        is_first_stage = inputs.progress < self.FREEZES_AT
        # In the second stage, steps alternate between its two kinds of target.
        if is_jump := not is_first_stage and inputs.step % 2:
            other, is_whole = inputs.uniform(count, 1, 1), inputs.uniform(count, 1, 1)
            is_whole = is_whole < WHOLE_JUMP_SHARE
            start, end = start.minimum(other) * ~is_whole, start.maximum(other).where(~is_whole, 1)
        x = _noised(blocks, inputs, start)
        logits = self.denoise(blocks, x, start, end)
        if is_first_stage:
            return inputs.loss(logits)
        with torch.no_grad():
            if is_jump:
                target = self.two_half_jumps(blocks, x, start, end)
            else:
                denoiser, same_blocks = inputs.frozen()
                assert isinstance(denoiser, FlashMap)
                target = denoiser.denoise(same_blocks, x, start, end).float().softmax(2)
        return inputs.mean(F.kl_div(logits.float().log_softmax(2), target, reduction="none").sum(2))

    def draft(self, blocks: Blocks, choose: Choose) -> list[Guess]:
        def from_noise() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
            # One draw serves every round, so drafts repeat and the global RNG is untouched.
            size, device = (1, blocks.shape.drafts, blocks.fixed_columns), blocks.anchors.device
            x = upload(torch.randn(size, generator=torch.Generator().manual_seed(0)), device)
            clocks = torch.linspace(0, 1, self.settings.passes + 1, device=device).view(-1, 1, 1, 1)
            return x, clocks, self._inputs(blocks, x, clocks[0], clocks[1])

        x, clocks, inputs = blocks.once(from_noise)
        logits, guesses = _logits(blocks, inputs), []
        for jumped in range(1, self.settings.passes):
            guesses.append(guess(blocks, logits))
            x = jump(x, logits.float().softmax(2), clocks[jumped - 1], clocks[jumped])
            logits = self.denoise(blocks, x, clocks[jumped], clocks[jumped + 1])
        return [*guesses, guess(blocks, logits, choose)]

    def denoise(
        self, blocks: Blocks, x: torch.Tensor, start: torch.Tensor, end: torch.Tensor
    ) -> torch.Tensor:
        """The logits of a jump from `x` `[n, drafts, fixed columns]`. Clocks are `[n, 1, 1]`."""
        return _logits(blocks, self._inputs(blocks, x, start, end))

    def _inputs(
        self, blocks: Blocks, x: torch.Tensor, start: torch.Tensor, end: torch.Tensor
    ) -> torch.Tensor:
        """What is added before each layer, `[layers, n, block, hidden]`."""
        s, t, width = time_at(start, x.shape[2]), time_at(end, x.shape[2]), (blocks.shape.hidden,)
        belief = F.rms_norm(blocks.blend((x * (s / (1 - s) ** 2)).softmax(2)), width)
        state = belief + self.gate * (t - s) * F.rms_norm(blocks.blend(x), width)
        state = F.pad(self.input_proj(state.to(belief.dtype)), (0, 0, 1, 0))
        waves = torch.arange(WAVES, device=x.device)
        starts, spans = torch.cos(math.pi * waves * start), torch.sin((waves + 1) * (end - start))
        shifts = self.start_proj(starts.to(belief.dtype)) + self.span_proj(spans.to(belief.dtype))
        first, *others = shifts.split(width[0], 2)
        return torch.stack(torch.broadcast_tensors(first + state, *others))

    def two_half_jumps(
        self, blocks: Blocks, x: torch.Tensor, start: torch.Tensor, end: torch.Tensor
    ) -> torch.Tensor:
        """The probabilities `[n, drafts, columns]` that make one jump equal two half jumps."""
        middle = (start + end) / 2
        s, u, t = (time_at(clock, x.shape[2]) for clock in (start, middle, end))
        first = self.denoise(blocks, x, start, middle).float().softmax(2)
        second = self.denoise(blocks, jump(x, first, start, middle), middle, end).float().softmax(2)
        return second.lerp(first, (1 - t) * (u - s) / ((1 - u) * (t - s)).clamp(min=1e-9))


def _logits(blocks: Blocks, inputs: torch.Tensor) -> torch.Tensor:
    x = blocks.masked()
    for index, shift in enumerate(inputs):
        x = blocks.layer(index, x + shift)
    return blocks.logits(blocks.norm(x[:, 1:]))


def time_at(clock: torch.Tensor, tokens: int) -> torch.Tensor:
    """The time s of each `clock` `[...]`, for a vocabulary of size `tokens`."""
    chances, times = _schedule(tokens, clock.device)
    return times[torch.searchsorted(chances, clock).clamp(max=len(times) - 1)].where(clock < 1, 1)


@functools.cache
def _schedule(tokens: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    leads = torch.linspace(0, 10, 2048, dtype=torch.float64)
    draws = torch.linspace(-8, 8, 321, dtype=torch.float64)
    wins = (torch.special.log_ndtr(draws + leads[:, None]) * max(1, tokens - 1)).exp()
    chances = wins @ (-draws.square() / 2).softmax(0)
    chances = (chances - chances[0]) / (1 - chances[0])
    return upload(chances.float(), device), upload((leads / (1 + leads)).float(), device)


def _noised(blocks: Blocks, inputs: LossInputs, clock: torch.Tensor) -> torch.Tensor:
    """The noised labels x at `clock`. A token outside the draft vocabulary gives only noise."""
    labels, s = inputs.labels[..., None], time_at(clock, blocks.fixed_columns)
    x = inputs.normal(*inputs.labels.shape, blocks.fixed_columns).mul_(1 - s)
    is_inside = (labels >= 0) & (labels < blocks.fixed_columns)
    return x.scatter_add_(2, labels * is_inside, s * is_inside)


def jump(
    x: torch.Tensor, chances: torch.Tensor, start: torch.Tensor, end: torch.Tensor
) -> torch.Tensor:
    """Where `x` `[n, drafts, fixed columns]` lands, given `chances` `[n, drafts, columns]`."""
    s, t = time_at(start, x.shape[2]), time_at(end, x.shape[2])
    return ((1 - t) * x + (t - s) * chances[..., : x.shape[2]]) / (1 - s)
