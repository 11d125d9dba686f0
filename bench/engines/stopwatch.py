"""Times a `generate` from its first new token to its last."""

import torch

from bench.core import devices


class Stopwatch:
    """A streamer, which gets the prompt first and then the tokens of each step."""

    def __init__(self, device: torch.device) -> None:
        self.first_tokens = self._puts = 0
        self.seconds = self._started = 0.0
        self._device = device

    def put(self, tokens: torch.Tensor) -> None:
        self._puts += 1
        if self._puts == 2:
            self._started, self.first_tokens = devices.clock(self._device), tokens.numel()

    def end(self) -> None:
        self.seconds = devices.clock(self._device) - self._started
