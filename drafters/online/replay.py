"""A replay buffer of recent traffic, bounded in bytes and in age."""

import random
import time
from collections import deque
from collections.abc import Callable, Iterator

import torch

from drafters.online.recording import Transcript
from drafters.train.examples import Example
from drafters.train.loop import PIECE_ANCHORS

KEEP_SECONDS = 3600
HELD_OUT_TRANSCRIPTS = 16
# How much more often an anchor is drawn if its round's draft was rejected.
FAILURE_WEIGHT = 2.0
# Training waits for new traffic once it has drawn each anchor about this often.
EPOCHS = 4


class Replay:
    """The oldest transcripts are dropped first.

    Attributes:
        credit: how many more anchors may be drawn.
    """

    def __init__(self, max_bytes: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._max_bytes, self._clock = max_bytes, clock
        self._training: deque[tuple[float, Transcript]] = deque()
        self._held_out: deque[tuple[float, Transcript]] = deque()
        self.nbytes = self.credit = self._anchors = 0

    @property
    def training(self) -> list[Example]:
        return [transcript.example for _, transcript in self._training]

    @property
    def held_out(self) -> list[Example]:
        return [transcript.example for _, transcript in self._held_out]

    @property
    def counts(self) -> tuple[int, int]:
        """Of the transcripts to train on, and of those held out."""
        return len(self._training), len(self._held_out)

    def add(self, transcript: Transcript) -> None:
        queue = self._held_out if transcript.is_held_out else self._training
        queue.append((self._clock(), transcript))
        self.nbytes += transcript.example.nbytes
        if not transcript.is_held_out:
            self._anchors += len(transcript.failed)
            self.credit += EPOCHS * len(transcript.failed)
        self.trim()

    def trim(self) -> None:
        if len(self._held_out) > HELD_OUT_TRANSCRIPTS:
            self._drop(self._held_out)
        expired = self._clock() - KEEP_SECONDS
        while queues := [queue for queue in (self._training, self._held_out) if queue]:
            oldest = min(queues, key=lambda queue: queue[0][0])
            if oldest[0][0] > expired and self.nbytes <= self._max_bytes:
                break
            self._drop(oldest)
        self.credit = min(self.credit, EPOCHS * self._anchors)

    def pieces(self, seed: int) -> Iterator[tuple[Example, list[int]]]:
        """An endless stream of anchors to train on. Half of them come from the newest quarter."""
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        while True:
            age = int(len(self._training) * rng.random() ** 2)
            yield self._piece(self._training[-1 - age][1], generator)

    def _piece(self, transcript: Transcript, rng: torch.Generator) -> tuple[Example, list[int]]:
        weights = torch.where(transcript.failed, FAILURE_WEIGHT, 1.0)
        chosen = weights.multinomial(min(PIECE_ANCHORS, len(weights)), generator=rng)
        self.credit -= len(chosen)
        return transcript.example, (chosen + transcript.example.prompt_length).tolist()

    def _drop(self, queue: deque[tuple[float, Transcript]]) -> None:
        _, transcript = queue.popleft()
        self.nbytes -= transcript.example.nbytes
        self._anchors -= 0 if transcript.is_held_out else len(transcript.failed)
