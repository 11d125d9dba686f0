"""A passage's log-probabilities, from plain transformers or through accel's cache."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from transformers.integrations import sdpa_attention

import accel
from accel.hf.cache import CACHE_KEYWORD, PagedCache


@dataclass(frozen=True)
class Passage:
    """`ids` `[tokens]` start at `position`. The first `history` tokens are context, not scored.

    Its log-probabilities come back to the device of `ids`, wherever the model is.
    """

    ids: torch.Tensor
    history: int
    position: int = 0

    def inputs(self, start: int, stop: int, model: Any) -> dict[str, torch.Tensor]:
        ids = self.ids[None, start:stop].to(model.device)
        positions = self.position + start + torch.arange(ids.shape[1], device=ids.device)
        return {"input_ids": ids, "position_ids": positions[None]}

    def log_probs(self, output: Any) -> torch.Tensor:
        logits: torch.Tensor = output.logits[0]
        return logits.float().log_softmax(-1).to(self.ids.device)


def without_attention_matrix(plain: Any) -> AbstractContextManager[Any]:
    """On a GPU, SDPA stores the whole matrix for grouped heads in float32, so they are repeated."""
    if plain.device.type != "cuda" or plain.dtype is not torch.float32:
        return nullcontext()
    return mock.patch.object(sdpa_attention, "use_gqa_in_sdpa", lambda *unused: False)


@torch.no_grad()
def plain_log_probs(plain: Any, passage: Passage, cache: Any = None) -> torch.Tensor:
    """`[scored, vocabulary]`: the predictions that follow each scored token.

    A `cache`, if given, holds the beginning of the history.
    """
    start, stop = 0 if cache is None else cache.get_seq_length(), len(passage.ids)
    caching = {"use_cache": False} if cache is None else {CACHE_KEYWORD: cache}
    inputs = passage.inputs(start, stop, plain) | caching
    with without_attention_matrix(plain):
        return passage.log_probs(plain(**inputs, logits_to_keep=stop - passage.history))


def decoded_log_probs(model: Any, passage: Passage) -> tuple[torch.Tensor, int]:
    """`[scored, vocabulary]` as single decode steps on accel's cache give it, and its bytes."""
    cache = prefilled(model, passage)
    return continued(model, passage, cache), cache.nbytes


@torch.no_grad()
def prefilled(model: Any, passage: Passage, cache: PagedCache | None = None) -> PagedCache:
    """Prefills the history into a new cache, or what is missing of it into `cache`."""
    cache = accel.new_cache(model) if cache is None else cache
    if (start := cache.get_seq_length()) < passage.history:
        inputs = passage.inputs(start, passage.history, model)
        with cache.prefilling():
            model(**inputs, logits_to_keep=1, **{CACHE_KEYWORD: cache})
    return cache


@torch.no_grad()
def continued(model: Any, passage: Passage, cache: PagedCache) -> torch.Tensor:
    """Log-probabilities `[scored, vocabulary]`, given a `cache` that holds the history."""
    inputs = passage.inputs(passage.history, len(passage.ids), model)
    return passage.log_probs(model(**inputs, **{CACHE_KEYWORD: cache}))


def mean_kl(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """KL(expected ‖ actual) in nats, averaged over log-probabilities `[tokens, vocabulary]`."""
    total = 0.0
    for rows in zip(expected, actual, strict=True):
        # In float32, a row's sum is off by more than a 16-bit engine's whole KL.
        p, q = (row.log_softmax(-1, dtype=torch.float64) for row in rows)
        total += float(p.exp() @ (p - q))
    return max(0.0, total / len(expected))


def cross_entropy(log_probs: torch.Tensor, passage: Passage) -> float:
    """The mean in nats, from `log_probs` `[scored, vocabulary]`. The last row has no label."""
    following = passage.ids[passage.history + 1 :, None]
    return -float(log_probs[:-1].gather(1, following).sum()) / max(1, len(following))
