"""Connects each forward of a model to its cache.

A hook on the base model opens a `Pass`, which reaches our layers as the keyword `accel_pass`. With
the keyword `accel_counts`, the input's one row holds that many new tokens of each cached sequence.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from accel.errors import AccelError
from accel.geometry import Geometry
from accel.hf.cache import CACHE_KEYWORD, PagedCache
from accel.hf.tally import Stats, tally_of
from accel.options import KVSettings
from drafters.experience import Experience
from drafters.interface import Source
from kvcache.layer import LayerSpec, Mode
from kvcache.store import KVStore

# Sees a layer's index, and its queries, keys and values `[tokens, heads, dim]` after RoPE.
Observer = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor], None]

# Transformers hands a 4D mask on untouched, so with this one it builds none.
_NO_MASK = torch.empty(0, 0, 0, 0)


@dataclass
class Pass:
    """One forward. `real` `[batch, columns]` is false on padding, and None if there is none."""

    cache: PagedCache
    rows: int
    columns: int
    real: torch.Tensor | None
    observer: Observer | None
    mode: Mode
    _angles: dict[int, tuple[torch.Tensor, ...]] = field(default_factory=dict)

    @property
    def is_plain_decode(self) -> bool:
        """Whether nothing has to happen between a layer's operators."""
        return self.mode == "decode" and self.real is None and self.observer is None

    def angles(self, cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """RoPE's `[batch or 1, columns, dim]` as `[batch * columns, dim]`, made once a pass."""
        if id(cos) not in self._angles:
            self._angles[id(cos)] = tuple(
                x.expand(self.rows, -1, -1).flatten(0, 1).contiguous() for x in (cos, sin)
            )
        return self._angles[id(cos)]

    def attend(
        self,
        layer: int,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float,
    ) -> torch.Tensor:
        """Each tensor is `[batch * columns, heads, dim]`. Padding attends to nothing."""
        if self.observer:
            self.observer(layer, queries, keys, values)
        if self.real is None:
            return self.cache.store.attend(layer, queries, keys, values, scale)
        real, out = self.real.flatten(), torch.zeros_like(queries)
        out[real] = self.cache.store.attend(layer, queries[real], keys[real], values[real], scale)
        return out


@dataclass
class Runtime:
    """What accel keeps for one model.

    Attributes:
        probe: the ids that uncalibrated means are taken from, if they are in use.
        sources: where drafts come from, by name. Without any, transformers' own loop decodes.
    """

    geometry: Geometry
    specs: list[LayerSpec]
    device: torch.device
    weight_dtype: torch.dtype
    settings: KVSettings = field(default_factory=KVSettings)
    probe: list[int] | None = None
    sources: dict[str, Source] = field(default_factory=dict)
    experience: Experience = field(default_factory=Experience)
    stats: Stats | None = None

    def empty_cache(self) -> PagedCache:
        return PagedCache(KVStore(self.specs, self.device))

    def open_pass(
        self, base: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[()], dict[str, Any]]:
        if arguments:
            names = inspect.signature(base.forward).parameters
            keywords = dict(zip(names, arguments, strict=False)) | keywords
        if keywords.get("output_attentions") or base.config.output_attentions:
            raise AccelError("output_attentions is not supported: accel builds no attention matrix")
        inputs = keywords.get("input_ids")
        inputs = keywords.get("inputs_embeds") if inputs is None else inputs
        if inputs is None or inputs.ndim < 2 or 0 in inputs.shape:
            raise AccelError("the input must be [batch, tokens], with at least one token")
        rows, columns = inputs.shape[:2]

        cache = self._cache_for(base, keywords)
        real = _real_columns(keywords.get("attention_mask"), rows, columns, cache)
        if counts := keywords.get("accel_counts"):
            mode: Mode = "decode"
        else:
            counts = [columns] * rows if real is None else real.sum(1).tolist()
            mode = cache.mode_for(columns)
        # A model with RoPE may generate past its context, as in transformers.
        if mode == "prefill" or self.geometry.model_type == "gpt2":
            self._check_context(cache, counts)
        cache.store.begin(counts, mode)
        real = None if real is None else real.to(self.device)
        keywords["accel_pass"] = Pass(
            cache, rows, columns, real, keywords.pop("accel_observer", None), mode
        )
        keywords["attention_mask"] = _NO_MASK
        return (), keywords

    def close_pass(
        self, base: Any, arguments: tuple[()], keywords: dict[str, Any], output: Any
    ) -> None:
        step: Pass = keywords["accel_pass"]
        step.cache.commit(0 if "accel_counts" in keywords else step.columns, step.real)
        if tally := tally_of(self):
            tally.count_pass(step.cache)

    def _cache_for(self, base: Any, keywords: dict[str, Any]) -> PagedCache:
        given = [keywords.pop(name, None) for name in ("cache", "past_key_values")]
        cache = next((item for item in given if item is not None), None)
        if cache is None:
            _refuse_packed_sequences(keywords)
            cache, wanted = self.empty_cache(), keywords.get("use_cache")
            if not (base.config.use_cache if wanted is None else wanted):
                return cache
        elif not isinstance(cache, PagedCache):
            raise AccelError(
                f"this model cannot use a {type(cache).__name__}; "
                "pass accel.new_cache(model), or none"
            )
        elif cache.store.specs is not self.specs and _shapes(cache.store.specs) != _shapes(
            self.specs
        ):
            raise AccelError("the cache was made for a model of another shape")
        keywords[CACHE_KEYWORD] = cache
        return cache

    def _check_context(self, cache: PagedCache, counts: list[int]) -> None:
        longest = max(map(sum, zip(cache.store.lengths or [0] * len(counts), counts, strict=False)))
        if longest > self.geometry.context:
            raise AccelError(
                f"the input is {longest} tokens long, "
                f"past the model's context of {self.geometry.context}"
            )


def _shapes(specs: list[LayerSpec]) -> list[tuple[int, int, int | None]]:
    return [(spec.heads, spec.dim, spec.window) for spec in specs]


def _real_columns(mask: Any, rows: int, columns: int, cache: PagedCache) -> torch.Tensor | None:
    if mask is None:
        return None
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
        raise AccelError("attention_mask must be a 2D padding mask; custom masks are not supported")
    seen = cache.get_seq_length()
    if mask.shape not in ((rows, seen + columns), (rows, columns)):
        raise AccelError(
            f"attention_mask is {tuple(mask.shape)}, where {seen} cached and {columns} new tokens "
            f"need {(rows, seen + columns)}"
        )
    if mask.shape[1] > columns:
        cache.follow_mask(mask[:, :seen].bool())
    real = mask[:, -columns:].bool()
    return None if real.all() else real


def _refuse_packed_sequences(keywords: dict[str, Any]) -> None:
    """Transformers reads positions that start again, without a mask, as separate documents."""
    positions = keywords.get("position_ids")
    if (
        positions is not None
        and keywords.get("attention_mask") is None
        and (positions.diff() < 1).any()
    ):
        raise AccelError("several sequences packed into one row are not supported; pad a batch")
