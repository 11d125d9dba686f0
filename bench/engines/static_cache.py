"""The baseline on a GPU: transformers with a static cache, on which `generate` compiles its steps
and replays them as CUDA graphs. A new cache would be captured again, so each engine keeps one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from transformers import CompileConfig, StaticCache

from accel.errors import first_line, warn
from accel.hf.cache import CACHE_KEYWORD
from bench.core import devices, graphs
from bench.engines.answering import Answerer, Answers, Prompts

SUFFIX = ", static cache"
# By default a second shape would be compiled with dynamic sizes, which is slower.
OPTIONS = {"compile_config": CompileConfig(dynamic=False)}
# A step reads the whole cache, so it is no longer than needed. SDPA pads any other length's mask.
ALIGNMENT = 16
# Coarser, so that tasks of about one length share a compilation.
TASK_ALIGNMENT = 128

T = TypeVar("T")


def new_cache(model: Any, tokens: int, alignment: int = ALIGNMENT) -> StaticCache:
    config = model.config.get_text_config(decoder=True)
    return StaticCache(config=config, max_cache_len=tokens + -tokens % alignment)


def attempted(name: str, run: Callable[[], T], device: torch.device) -> T | None:
    """None, with a warning, if a peer fails: many models do not compile or take a static cache."""
    try:
        return run()
    except Exception as error:
        warn(f"{name} is left out, since it fails: {first_line(error)[:200]}")
    devices.free_memory(device)
    return None


def warn_unless_in_graphs(name: str, share: float) -> None:
    if share < 1:
        warn(f"{name} replayed a CUDA graph in only {share:.0%} of its steps, so it may be slow")


@dataclass(frozen=True)
class StaticAnswerer(Answerer):
    """`cache` is kept. Each answer begins with the tokens of `prefix`, a dynamic cache, if any."""

    cache: Any = None
    prefix: Callable[[], Any] | None = None

    @classmethod
    def tried(
        cls,
        name: str,
        model: Any,
        batches: Sequence[Prompts],
        tokens: int,
        prefix: Callable[[], Any] | None = None,
    ) -> "StaticAnswerer | None":
        """One that has room for these batches and has compiled its step, or None if that fails."""

        def compiled() -> StaticAnswerer:
            longest = max(len(prompt) for prompts in batches for prompt in prompts)
            cache = new_cache(model, longest + tokens, TASK_ALIGNMENT)
            answerer = cls(model, cache=cache, prefix=prefix)
            answerer.answer(batches[0], tokens)
            return answerer

        return attempted(name, compiled, model.device)

    def answer(self, prompts: Prompts, tokens: int) -> Answers:
        self.cache.reset()
        for index, layer in enumerate(self.prefix().layers if self.prefix else ()):
            self.cache.update(layer.keys, layer.values, index)
        # A hook that counts passes would be traced, and compiled again for each count.
        with graphs.counting_replays() as replays:
            answers = self._generate(prompts, tokens, OPTIONS | {CACHE_KEYWORD: self.cache})
        passes = max(map(len, answers.rows))
        return replace(answers, passes=passes, graph_passes=min(len(replays), passes - 1))
