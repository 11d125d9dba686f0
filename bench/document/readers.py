"""Engines that prefill a document once, and start every answer from its cache."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import DynamicCache

from accel.hf.cache import CACHE_KEYWORD, PagedCache
from bench.core import devices, log_probs
from bench.core.log_probs import Passage
from bench.core.results import Row
from bench.engines.answering import Answerer, Answers, Prompts
from bench.engines.decoding import cache_bytes, cast_cache
from bench.engines.llama_cpp.answering import LlamaCppAnswerer


class Reader:
    """A transformers model, plain or from accel, with the cache of `length` tokens."""

    def __init__(self, model: Any, cache: Any, seconds: float | None = None) -> None:
        self.model, self.prompt_seconds, self._cache = model, seconds, cache
        self.length, self.kv_bytes = cache.get_seq_length(), cache_bytes(cache)

    @classmethod
    @torch.no_grad()
    def plain(cls, model: Any, ids: list[int]) -> "Reader":
        def read() -> DynamicCache:
            cache, prompt = DynamicCache(config=model.config), torch.tensor([ids])
            with log_probs.without_attention_matrix(model):
                model(prompt.to(model.device), logits_to_keep=1, **{CACHE_KEYWORD: cache})
            return cache

        return cls._timed(model, read)

    @classmethod
    def accel(cls, model: Any, ids: list[int]) -> "Reader":
        passage = Passage(torch.tensor(ids), len(ids))
        return cls._timed(model, lambda: log_probs.prefilled(model, passage))

    @classmethod
    def _timed(cls, model: Any, read: Callable[[], Any]) -> "Reader":
        # A GPU's first reading compiles kernels.
        if model.device.type == "cuda":
            read()
        started, cache = devices.clock(model.device), read()
        return cls(model, cache, devices.clock(model.device) - started)

    def continued_by(self, model: Any, ids: list[int]) -> "Reader":
        cache = cast_cache(self.rewound(), model)
        return Reader.plain(model, ids) if cache is None else Reader(model, cache)

    def rewound(self) -> Any:
        """The document's cache. A plain one takes gigabytes, so it is cropped and not copied."""
        if isinstance(self._cache, PagedCache) or any(self._cache.is_sliding):
            return copy.deepcopy(self._cache)
        if surplus := self._cache.get_seq_length() - self.length:
            self._cache.crop(-surplus)
        return self._cache

    @torch.no_grad()
    def log_probs(self, passage: Passage) -> torch.Tensor:
        """`[scored, vocabulary]`, of a passage that begins with the document."""
        cache = self.rewound()
        if isinstance(cache, PagedCache):
            log_probs.prefilled(self.model, passage, cache)
            return log_probs.continued(self.model, passage, cache)
        return log_probs.plain_log_probs(self.model, passage, cache)


@dataclass(frozen=True)
class Resuming:
    """Answers from a reader's cache. `max_tokens` caps the answers' length."""

    reader: Reader
    answerer: Answerer
    max_tokens: int | None = None

    @property
    def device(self) -> torch.device:
        return self.answerer.device

    def answer(self, prompts: Prompts, tokens: int) -> Answers:
        answerer = replace(self.answerer, options={CACHE_KEYWORD: self.reader.rewound()})
        return answerer.answer(prompts, min(tokens, self.max_tokens or tokens))

    def costs(self) -> Row:
        """The prefill's time and bytes, reported only once for a reader: without drafts."""
        if self.answerer.reference:
            return {}
        return {"prompt_seconds": self.reader.prompt_seconds, "kv_bytes": self.reader.kv_bytes}


@dataclass(frozen=True)
class LlamaCppResuming(LlamaCppAnswerer):
    """`length` is the document's tokens."""

    length: int = 0

    def log_probs(self, passage: Passage) -> torch.Tensor:
        """`[scored, vocabulary]`, of a passage that begins with the document."""
        return self.reader.log_probs(passage, self.length)

    def costs(self) -> Row:
        return {} if self.drafts else {"prompt_seconds": self.reader.prompt_seconds}
