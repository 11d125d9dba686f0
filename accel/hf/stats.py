"""Statistics of a `generate`."""

import time
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch

from accel.hf.cache import PagedCache
from drafters.control.clock import Instant, now
from drafters.control.stats import DraftStats


@dataclass(frozen=True)
class Stats:
    """Statistics of the last `generate`.

    Attributes:
        new_tokens: tokens added to the longest row.
        target_passes: forward passes of the model, including the prefill.
        kv_bytes: bytes that the cache held at the end.
        kernels: "avx512", "avx2", "portable", "triton" or "reference".
        prompt_seconds: the time until the first pass ended.
        decode_seconds: the time after that.
        drafted_tokens: drafted tokens that were verified, in all rows.
        accepted_tokens: how many of those saved a step.
        drafts: the same by source and slot, and the time that drafting and verifying took.
        graph_passes: the passes that replayed a CUDA graph.
        skipped_layers: the layers that early exits did not run, as the mean of the decoded tokens.
    """

    new_tokens: int
    target_passes: int
    kv_bytes: int
    kernels: str
    prompt_seconds: float
    decode_seconds: float
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    drafts: DraftStats = field(default_factory=DraftStats, repr=False, compare=False)
    graph_passes: int = 0
    skipped_layers: float = 0.0


class StatsCollector:
    def __init__(self) -> None:
        self.passes, self.drafts = 0, DraftStats()
        self.graph_passes = self._skipped = self._decoded = 0
        self._cache: PagedCache | None = None
        self._started = time.perf_counter()
        self._prompt_read: Instant = self._started

    def count_pass(self, cache: PagedCache) -> None:
        self._prompt_read = self._prompt_read if self.passes else now(cache.store.device)
        self.passes, self._cache = self.passes + 1, cache

    def count_exits(self, skipped: int, tokens: int) -> None:
        self._skipped, self._decoded = self._skipped + skipped, self._decoded + tokens

    def stats(self, new_tokens: int, kernels: str) -> Stats:
        # The host runs ahead of a GPU, so only the device knows when the prompt's pass ended.
        device = torch.device("cpu") if self._cache is None else self._cache.store.device
        decode_seconds = now(device) - self._prompt_read
        return Stats(
            new_tokens=new_tokens,
            target_passes=self.passes,
            kv_bytes=0 if self._cache is None else self._cache.nbytes,
            kernels=kernels,
            prompt_seconds=max(0.0, time.perf_counter() - self._started - decode_seconds),
            decode_seconds=decode_seconds,
            drafted_tokens=self.drafts.verified.total(),
            accepted_tokens=self.drafts.accepted.total(),
            drafts=self.drafts,
            graph_passes=self.graph_passes,
            skipped_layers=self._skipped / max(1, self._decoded),
        )


# The runtime and the collector of the `generate` that is running in this thread.
running: ContextVar[tuple[object, StatsCollector]] = ContextVar("running")


def collector_of(runtime: object) -> StatsCollector | None:
    owner, collector = running.get((None, None))
    return collector if owner is runtime else None
