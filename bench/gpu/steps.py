"""Checks that a model's CUDA graphs give the logits of its eager steps."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

import accel
from accel.hf.cache import CACHE_KEYWORD
from bench.core import graphs
from bench.core.results import Row
from bench.gpu import models
from bench.gpu.stage import Stage

# Two layers round much less than a whole model does. A stale address gives about 1.
TOLERANCE = 0.06
# A last bit may send a token to another expert.
MOST_REROUTED = 0.1
# Three sequences are padded to a graph of four.
BATCH, BLOCK, REJECTED = 3, 4, 2
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
WINDOWS = {"sliding_window": 96, "layer_types": ["sliding_attention", "full_attention"]}
EXACT: dict[str, Any] = {"kv": "exact"}
INT4: dict[str, Any] = {"kv": "int4", "recent": 16}


class Case(NamedTuple):
    """A model type with changes to its config, and the options that it is loaded with."""

    family: str
    changes: dict[str, Any]
    options: dict[str, Any]


def fused(stage: Stage) -> Iterator[Row]:
    """On accel's own decoder layer."""
    settings = [EXACT, INT4, INT4 | {"evict": "window", "kv_budget": 64}]
    return _compared(stage, [Case("qwen3", {}, options) for options in settings])


def compiled(stage: Stage) -> Iterator[Row]:
    """On stock layers, which go through `torch.compile`. Its last bits would tip INT4 codes."""
    families: dict[str, Any] = {"olmo2": {}, "qwen3_moe": EXPERTS, "gemma3_text": WINDOWS}
    return _compared(stage, [Case(name, changes, EXACT) for name, changes in families.items()])


def _compared(stage: Stage, cases: Sequence[Case]) -> Iterator[Row]:
    prompts, widths = stage.pick(((60, 250), [1, 1, 1, BLOCK] * 30), ((63,), [1, BLOCK, 1]))
    for family, changes, options in stage.in_time(cases):
        small = {"num_hidden_layers": 2, "vocab_size": stage.pick(4096, 256)}
        model = models.loaded(models.plain(stage, family, **small, **changes), **options)
        with models.without_graphs(model):
            expected, _ = _decoded(model, prompts, widths)
        with warnings.catch_warnings(record=True) as heard, graphs.counting_replays() as replays:
            warnings.simplefilter("always", accel.AccelWarning)
            actual, growths = _decoded(model, prompts, widths)
        fallback = next((str(x.message) for x in heard if x.category is accel.AccelWarning), None)
        errors = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).nan_to_num(1e9, 1e9)
        wrong, steps = float((errors > TOLERANCE).float().mean()), len(prompts) * len(widths)
        is_right = wrong <= (MOST_REROUTED if changes is EXPERTS else 0)
        has_replayed = len(replays) >= steps or stage.device.type == "cpu"
        yield {
            "family": family,
            "setting": " ".join(str(options[key]) for key in ("kv", "evict") if key in options),
            "steps": steps,
            "replays": len(replays),
            "pool_changes": growths,
            "error": float(errors.max()),
            "fallback": fallback,
            "ok": is_right and has_replayed and growths > 0 and not fallback,
        }


@torch.no_grad()
def _decoded(model: Any, prompts: Sequence[int], widths: Sequence[int]) -> tuple[torch.Tensor, int]:
    """Logits `[tokens, vocabulary]` from caches that take turns, and how often a pool changed."""
    texts = [
        models.random_ids(model, BATCH, n + sum(widths)).split([n, *widths], 1) for n in prompts
    ]
    caches, logits, growths = [accel.new_cache(model) for _ in prompts], [], 0
    for cache, (prompt, *_) in zip(caches, texts, strict=True):
        with cache.prefilling():
            model(prompt, logits_to_keep=1, **{CACHE_KEYWORD: cache})
    for step, width in enumerate(widths, 1):
        for cache, text in zip(caches, texts, strict=True):
            before = [layer.nbytes for layer in cache.store.layers]
            logits.append(model(text[step], **{CACHE_KEYWORD: cache}).logits.flatten(0, 1))
            growths += before != [layer.nbytes for layer in cache.store.layers]
            # A block may span an eviction, which cannot be undone.
            if width == BLOCK and not cache.evicting:
                cache.crop(-REJECTED)
    return torch.cat(logits).float(), growths
