"""The time to the first token: from a saved cache, from stored documents, and in a server."""

import itertools
import math
import random
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

import accel
from accel.config.documents import SEPARATOR
from accel.data.framing import frame
from accel.errors import AccelError
from accel.hf.cache import CACHE_KEYWORD, PagedCache
from accel.hf.runtime import runtime_of
from accel.utils.progress import Progress
from bench.core import timing
from bench.core.results import Row, Section
from bench.documents.methods import FULL, JOINED, Method, Models, forget_pages, prefilled
from bench.documents.questions import Case, Fact
from bench.serving.client import Client

ANSWER_TOKENS = 32


def saved_cache(
    models: Models, ids: list[int], folder: Path, rounds: int, progress: Progress
) -> Section:
    """The saved cache has all of the prompt but its last token, which `generate` needs."""
    model, path = models.plain, folder / "cache.safetensors"
    inputs = torch.tensor([ids], device=model.device)

    def answer(cache: PagedCache, tokens: int = 1) -> list[int]:
        lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens, CACHE_KEYWORD: cache}
        mask = torch.ones_like(inputs)
        return list(
            model.generate(inputs, attention_mask=mask, do_sample=False, **lengths)[0].tolist()
        )

    def from_disk() -> float:
        forget_pages(folder)
        return timing.seconds_of(lambda: answer(accel.load_cache(model, path)))

    (cache := prefilled(model, ids[:-1])).save(path)
    is_same = answer(cache, ANSWER_TOKENS) == answer(accel.load_cache(model, path), ANSWER_TOKENS)
    timers = {FULL: partial(timing.seconds_of, lambda: answer(accel.new_cache(model)))}
    rows = _rows(timing.in_turns(timers | {"saved": from_disk}, rounds, "Saved cache", progress))
    share = path.stat().st_size / runtime_of(model).model_spec.bfloat16_bytes(len(ids) - 1)
    rows[1] |= {
        "file_bytes": path.stat().st_size,
        "share_of_bfloat16": share,
        "same_tokens": is_same,
    }
    return Section("saved", f"A saved cache of {len(ids):,} tokens, from disk; {_of(rounds)}", rows)


def stored_documents(
    models: Models,
    methods: Mapping[str, Method],
    case: Case,
    folder: Path,
    rounds: int,
    progress: Progress,
) -> Section:
    fact, timers, held = case.facts[0], {}, {}
    start, asked = frame(models.tokenizer, fact.question)

    def first_token(model: Any, cache_for: Callable[[Fact], PagedCache], own: Path) -> float:
        forget_pages(own)
        return timing.seconds_of(lambda: prefilled(model, asked, cache_for(fact)))

    ids = [token for part in (start, *case.documents, asked) for token in part]
    timers[FULL] = partial(timing.seconds_of, lambda: prefilled(models.plain, ids))
    for number, (name, method) in enumerate(methods.items()):
        if name != FULL:
            (own := folder / str(number)).mkdir()
            timers[name] = partial(first_token, method.model, method.prepare(case, own), own)
            held[name] = sum(path.stat().st_size for path in own.iterdir())
    rows = _rows(timing.in_turns(timers, rounds, "Stored documents", progress))
    whole = runtime_of(models.plain).model_spec.bfloat16_bytes(len(ids) - len(asked))
    for row in rows[1:]:
        row |= {
            "folder_bytes": held[row["method"]],
            "share_of_bfloat16": held[row["method"]] / whole,
        }
    title = f"{_described(case)}, in a new order, from disk; {_of(rounds)}"
    return Section("stored", title, rows)


def served(client: Client, tokenizer: Any, case: Case, rounds: int, progress: Progress) -> Section:
    """No order comes twice, and no plain prompt starts as another, so the radix cache has none."""
    if math.factorial(len(case.texts)) < rounds + 2:
        raise AccelError(f"{len(case.texts)} documents have too few orders for {rounds} rounds")
    start, asked = map(tokenizer.decode, frame(tokenizer, case.facts[0].question))
    orders = itertools.permutations(map(tokenizer.decode, case.documents))

    def first_token(prompt: str) -> float:
        reply = client.complete(prompt, 2)
        return reply.chunks[0][0] - reply.sent

    def whole() -> float:
        texts = map(tokenizer.decode, case.documents)
        return first_token(f"{start}{random.SystemRandom().random()}\n{''.join(texts)}{asked}")

    def joined() -> float:
        return first_token(SEPARATOR.join((start, *next(orders), asked)))

    joined()
    rows = _rows(timing.in_turns({FULL: whole, JOINED: joined}, rounds, "Server", progress))
    return Section("served", f"{_described(case)} at {client.name}; {_of(rounds)}", rows)


def _rows(seconds: Mapping[str, list[float]]) -> list[Row]:
    return [
        {
            "method": name,
            "seconds_to_first_token": timing.spread(own),
            "over_full_prefill": timing.ratio(seconds[FULL], own),
        }
        for name, own in seconds.items()
    ]


def _described(case: Case) -> str:
    return f"{len(case.documents)} documents with {sum(map(len, case.documents)):,} tokens in all"


def _of(rounds: int) -> str:
    return f"median (lowest–highest) of {rounds}"
