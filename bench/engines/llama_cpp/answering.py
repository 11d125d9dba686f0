"""llama.cpp's greedy answers: plainly, with its lookup, or with a smaller model's drafts."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from bench.core import devices
from bench.engines.answering import Answers, Prompts
from bench.engines.llama_cpp.engine import LlamaCpp

# What llama-cpp-python suggests for CPUs, and its default.
LOOKUPS = (2, 10)
# llama.cpp's default for a draft model.
MODEL_DRAFTS = 3


@dataclass(frozen=True)
class LlamaCppAnswerer:
    """Answerers may share a `reader`, which keeps what the last prompt has in common with the next.

    Attributes:
        drafts: the tokens that `small` drafts, or else lookup. It reads the prompt untimed.
        max_tokens: a limit for one that does not draft, whose tokens all take the same time.
    """

    reader: LlamaCpp
    ends: frozenset[int]
    drafts: int = 0
    small: LlamaCpp | None = None
    max_tokens: int | None = None
    device: torch.device = devices.CPU

    def answer(self, prompts: Prompts, tokens: int) -> Answers:
        [prompt], tokens = prompts, min(tokens, self.max_tokens or tokens)
        for engine in filter(None, (self.small, self.reader)):
            engine.go_to(prompt)
        row, passes = [int(self.reader.logits().argmax())], 1
        started = time.perf_counter()
        while len(row) < tokens and row[-1] not in self.ends:
            draft = self._draft([*prompt, *row], min(self.drafts, tokens - len(row) - 1))
            for token in self.reader.step(row[-1], draft):
                row += [] if row[-1] in self.ends else [token]
            passes += 1
        seconds = time.perf_counter() - started
        return Answers([row], passes, seconds / max(1, len(row) - 1), seconds)

    def _draft(self, text: Sequence[int], count: int) -> list[int]:
        if not self.small:
            return self.reader.lookup(text, count) if count else []
        draft: list[int] = []
        while len(draft) < count:
            self.small.go_to([*text, *draft])
            draft.append(int(self.small.logits().argmax()))
        return draft
