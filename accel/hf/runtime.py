"""Connects each forward of a model to its cache.

A hook on the base model opens a `Pass`, which reaches our layers as the keyword `accel_pass`. With
the keyword `accel_counts`, the input's one row holds that many new tokens of each cached sequence.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from accel.errors import AccelError
from accel.eviction.choice import Eviction
from accel.geometry import Geometry
from accel.hf.cache import CACHE_KEYWORD, PagedCache
from accel.hf.tally import Stats, tally_of
from accel.options import KVSettings
from drafters.experience import Experience
from drafters.interface import Source
from kvcache.eviction.notebook import Notebook
from kvcache.eviction.store import EvictingStore
from kvcache.layer import LayerSpec, Mode
from kvcache.scan.index import Scan
from kvcache.scan.memory import NoRoomError
from kvcache.scan.store import ScanningStore
from kvcache.store import KVStore

# Sees a layer's index, its queries, keys and values `[tokens, heads, dim]` after RoPE, and
# attention's input `[tokens, hidden]`.
Observer = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], None]

# Transformers hands a 4D mask on untouched, so with this one it builds none.
_NO_MASK = torch.empty(0, 0, 0, 0)


@dataclass
class Pass:
    """One forward. `real` `[batch, columns]` is false on padding, and None if there is none.

    With `chunked_counts`, each row's real tokens, it has not begun: `chunks` splits it up.
    """

    cache: PagedCache
    rows: int
    columns: int
    real: torch.Tensor | None
    observer: Observer | None
    mode: Mode
    chunked_counts: Sequence[int] = ()
    _angles: dict[int, tuple[torch.Tensor, ...]] = field(default_factory=dict)

    @property
    def is_plain_decode(self) -> bool:
        """Whether nothing has to happen between a layer's operators."""
        is_plain = self.real is None and self.observer is None and self.cache.store.is_dense
        return self.mode == "decode" and is_plain

    @functools.cached_property
    def notebook(self) -> Notebook | None:
        return store.notebook if (store := self.cache.evicting) else None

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
        hidden: Callable[[], torch.Tensor],
    ) -> torch.Tensor:
        """Each tensor is `[batch * columns, heads, dim]`. Padding attends to nothing.

        `hidden` gives attention's input `[batch, columns, hidden]`, which is seldom needed.
        """
        if self.observer:
            self.observer(layer, queries, keys, values, hidden().flatten(0, 1))
        real = slice(None) if self.real is None else self.real.flatten()
        if self.notebook:
            self.notebook.add(layer, hidden().flatten(0, 1)[real], keys[real], values[real])
        if self.real is None:
            return self.cache.store.attend(layer, queries, keys, values, scale)
        out = torch.zeros_like(queries)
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
    eviction: Eviction | None = None
    scan: Scan | None = None
    probe: list[int] | None = None
    sources: dict[str, Source] = field(default_factory=dict)
    experience: Experience = field(default_factory=Experience)
    stats: Stats | None = None

    def empty_cache(self) -> PagedCache:
        if own := self.eviction:
            return PagedCache(EvictingStore(self.specs, self.device, own.policy, own.rule))
        if self.scan:
            return PagedCache(ScanningStore(self.specs, self.device, self.scan))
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
        store = cache.evicting
        is_chunked = store and mode == "prefill" and store.next_chunk(counts) != counts
        if not is_chunked:
            try:
                cache.store.begin(counts, mode)
            except NoRoomError as error:
                raise AccelError(str(error)) from error
        real = None if real is None else real.to(self.device)
        observer, left = keywords.pop("accel_observer", None), counts if is_chunked else ()
        keywords["accel_pass"] = Pass(cache, rows, columns, real, observer, mode, left)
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
        elif cache.evicting and not self.eviction:
            raise AccelError("the cache evicts, and this model was loaded without evict")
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
    seen = cache.get_seq_length()
    if mask is None:
        return None
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
        raise AccelError("attention_mask must be a 2D padding mask; custom masks are not supported")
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
