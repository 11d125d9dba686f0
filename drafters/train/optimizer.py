"""Adam in the eigenbasis of each matrix's inputs: one-sided SOAP (Vyas et al., arXiv 2409.11321).

A small drafter is bound by arithmetic, and this learns more from each step than Adam. Torch's Muon
does too, but it iterates in bfloat16, which most CPUs only emulate.
"""

from collections.abc import Mapping

import torch
from torch import nn

FIRST_DECAY, SECOND_DECAY, GRAM_DECAY = 0.9, 0.99, 0.9
WEIGHT_DECAY = 0.05
# The weights of norms are far larger than those of matrices, and need larger steps.
VECTOR_RATE = 3.0
# Wider inputs are rotated in blocks of at most this many.
MAX_BLOCK = 768
GRAM_STEPS, BASIS_STEPS = 2, 32


class Soap:
    """`state` is all that a resumed run needs. Moments are kept in the rotated basis.

    `rates` has factors on the learning rate, by a parameter's name.
    """

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], rates: Mapping[str, float] | None = None
    ) -> None:
        self._parameters, self._rates = parameters, rates or {}
        self.state: dict[str, torch.Tensor] = {}
        for name, parameter in parameters.items():
            blocks = _in_blocks(parameter.data)
            self.state[f"{name}.first"] = blocks.new_zeros(blocks.shape)
            self.state[f"{name}.second"] = blocks.new_zeros(blocks.shape)
            if parameter.ndim == 2:
                count, _, width = blocks.shape
                identity = torch.eye(width, device=blocks.device).repeat(count, 1, 1)
                self.state[f"{name}.gram"] = torch.zeros_like(identity)
                self.state[f"{name}.basis"] = identity

    @torch.no_grad()
    def step(self, number: int, rate: float) -> None:
        """Applies and clears the gradients. Steps count from 1. It may run under autocast."""
        size = rate * (1 - SECOND_DECAY**number) ** 0.5 / (1 - FIRST_DECAY**number)
        for name, parameter in self._parameters.items():
            first, second = self.state[f"{name}.first"], self.state[f"{name}.second"]
            factor = self._rates.get(name, 1.0)
            assert parameter.grad is not None
            gradient, parameter.grad = _in_blocks(parameter.grad), None
            if (basis := self.state.get(f"{name}.basis")) is not None:
                self._update_basis(name, gradient, number)
                gradient = (gradient @ basis).float()
                parameter.mul_(1 - factor * rate * WEIGHT_DECAY)
            first.lerp_(gradient, 1 - FIRST_DECAY)
            second.mul_(SECOND_DECAY).addcmul_(gradient, gradient, value=1 - SECOND_DECAY)
            update = first / second.sqrt().add_(1e-9)
            update = update * VECTOR_RATE if basis is None else update @ basis.mT
            _in_blocks(parameter).sub_(update, alpha=factor * size)

    def _update_basis(self, name: str, gradient: torch.Tensor, number: int) -> None:
        first, second, gram, basis = (
            self.state[f"{name}.{part}"] for part in ("first", "second", "gram", "basis")
        )
        is_early = number & (number - 1) == 0
        if is_early or number % GRAM_STEPS == 0:
            gram.mul_(GRAM_DECAY).add_(gradient.mT @ gradient)
        if is_early or number % BASIS_STEPS == 0:
            largest = gram.amax((1, 2), keepdim=True).clamp(min=1e-30)
            with torch.autocast(gram.device.type, enabled=False):
                new = torch.linalg.eigh(gram / largest).eigenvectors
                change = basis.mT @ new
                first.copy_(first @ change)
                second.copy_(second @ change.square())
            basis.copy_(new)


def _in_blocks(tensor: torch.Tensor) -> torch.Tensor:
    """A matrix `[outputs, inputs]` as a view `[blocks, outputs, inputs / blocks]`."""
    if tensor.ndim != 2:
        return tensor
    inputs = tensor.shape[1]
    count = next(n for n in range(-(-inputs // MAX_BLOCK), inputs + 1) if inputs % n == 0)
    return tensor.unflatten(1, (count, -1)).transpose(0, 1)
