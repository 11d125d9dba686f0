"""Fills the store with the target's answers, a batch at a time, until a budget is spent."""

import ctypes
import itertools
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from accel.errors import warn
from accel.hf.answers import answer
from accel.train.offline.questions import Question
from accel.train.offline.store import Store
from accel.utils.progress import Progress

LABEL = "Writing answers"


class Budget(NamedTuple):
    """Writing stops at the first limit reached. `tokens` counts answer tokens only."""

    tokens: float
    seconds: float
    nbytes: float


def batched(questions: Iterator[Question], size: int) -> Iterator[list[Question]]:
    while batch := list(itertools.islice(questions, size)):
        yield batch


def fill(
    model: Any,
    layer_ids: Sequence[int],
    answer_tokens: int,
    store: Store,
    batches: Iterator[Sequence[Question]],
    budget: Budget,
    seed: int,
    progress: Progress,
) -> None:
    """Resume after the store's last batch. Write at least one, if it fits `budget.nbytes`."""

    def report(written: int, started: float) -> float:
        tokens, seconds = store.tokens + written, store.seconds + time.perf_counter() - started
        share = max(tokens / budget.tokens, seconds / budget.seconds, store.nbytes / budget.nbytes)
        progress(LABEL, min(99, int(100 * share)), 100)
        return share

    for batch in itertools.islice(batches, store.files, None):
        started = time.perf_counter()
        if report(0, started) >= 1 and store.files:
            break
        randomness = torch.Generator().manual_seed(seed + store.files)
        draws = [randomness if question.is_repeat else None for question in batch]
        prompts, on_step = [q.ids for q in batch], partial(report, started=started)
        examples = answer(model, prompts, layer_ids, answer_tokens, draws, on_step)
        sizes = itertools.accumulate(example.nbytes for example in examples)
        fitting = sum(size <= budget.nbytes - store.nbytes for size in sizes)
        if fitting:
            store.add(examples[:fitting], time.perf_counter() - started)
        if fitting < len(examples):
            warn("the store is full; a larger --store-gb would give the drafter more to learn from")
            break
        del examples
        _return_freed_memory()
    progress(LABEL, 100, 100)


def _return_freed_memory() -> None:
    """glibc keeps what a batch has freed, in pieces that the next one does not all reuse."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
