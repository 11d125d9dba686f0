"""A model in this process that takes turns with the servers, to show what serving costs."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from accel.config.model import LoadOptions
from accel.hf import loading
from accel.hf.generation import with_plain_generation
from accel.resolve import locate
from bench.core import devices
from bench.serving.client import Reply


class _Arrivals:
    """A streamer, which gets the prompt first. It makes no text, unlike a server."""

    def __init__(self, device: torch.device) -> None:
        self.chunks: list[tuple[float, float]] = []
        self._device = device

    def put(self, tokens: torch.Tensor) -> None:
        count = self.chunks[-1][1] + tokens.numel() if self.chunks else 0
        self.chunks.append((devices.clock(self._device), count))

    def end(self) -> None:
        pass


class PythonAPI:
    """Answers as a `Client` does, one request at a time."""

    name = "Python API"

    def __init__(self, source: str, options: LoadOptions) -> None:
        self.model = source
        # All of torch's work stays on one thread, since OpenMP slows down with a second team.
        self._thread = ThreadPoolExecutor(1)
        self._tokenizer, self._loaded = self._thread.submit(_load, source, options).result()

    def complete(self, prompt: str, new_tokens: int) -> Reply:
        return self._thread.submit(self._generate, prompt, new_tokens).result()

    def _generate(self, prompt: str, new_tokens: int) -> Reply:
        sent, device = time.perf_counter(), self._loaded.device
        ids = self._tokenizer(prompt, return_tensors="pt").input_ids.to(device)
        self._loaded.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=new_tokens,
            do_sample=False,
            eos_token_id=None,
            streamer=(arrivals := _Arrivals(device)),
        )
        return Reply(sent, ids.shape[1], arrivals.chunks[1:])


def _load(source: str, options: LoadOptions) -> tuple[Any, Any]:
    checkpoint, bundle = locate(source)
    tokenizer = checkpoint.require_tokenizer()
    return tokenizer, with_plain_generation(loading.load(checkpoint, bundle, options), tokenizer)
