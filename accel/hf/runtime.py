"""accel's state for a loaded model, and for one forward batch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from accel.compression.stages.kv import KVPart
from accel.config.kv import KVSettings
from accel.errors import AccelError
from accel.hf.cache import PagedCache
from accel.hf.cache_identity import CacheIdentity, Checksum
from accel.hf.stats import Stats
from accel.io.model_spec import ModelSpec
from accel.resolve import Parts
from drafters.base import Source
from drafters.control.estimates import Estimates
from kvcache.calibration.observed import AttentionInputs, Observer
from kvcache.eviction.score_buffer import ScoreBuffer
from kvcache.eviction.store import EvictingStore
from kvcache.layer import LayerSpec, Mode
from kvcache.sparse.index import Scan
from kvcache.sparse.store import ScanningStore
from kvcache.store import KVStore


@dataclass
class ForwardBatch:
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
        is_plain = self.real is None and self.observer is None and self.cache.store.is_dense
        return self.mode == "decode" and is_plain

    @functools.cached_property
    def score_buffer(self) -> ScoreBuffer | None:
        return store.score_buffer if (store := self.cache.evicting) else None

    def angles(self, cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """RoPE's `[batch or 1, columns, dim]` as `[batch * columns, dim]`, cached for this pass."""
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
            self.observer(layer, AttentionInputs(queries, keys, values, hidden().flatten(0, 1)))
        real = slice(None) if self.real is None else self.real.flatten()
        if self.score_buffer:
            inputs = (hidden().flatten(0, 1)[real], queries[real], keys[real], values[real])
            self.score_buffer.add(layer, *inputs, scale)
        if self.real is None:
            return self.cache.store.attend(layer, queries, keys, values, scale)
        out = torch.zeros_like(queries)
        out[real] = self.cache.store.attend(layer, queries[real], keys[real], values[real], scale)
        return out


@dataclass
class Runtime:
    """accel's state for one loaded model.

    Attributes:
        dtype: the activations' dtype.
        parts: its settings, with their transforms and scorer.
        is_private: whether it comes from a bundle that only its owner may read.
        sources: where drafts come from, by name. Without any, transformers' own loop decodes.
    """

    model_spec: ModelSpec
    specs: list[LayerSpec]
    device: torch.device
    dtype: torch.dtype
    weight_dtype: torch.dtype
    weights: Checksum
    parts: Parts = field(default_factory=lambda: Parts(KVPart(KVSettings())))
    scan: Scan | None = None
    is_private: bool = False
    sources: dict[str, Source] = field(default_factory=dict)
    estimates: Estimates = field(default_factory=Estimates)
    stats: Stats | None = None

    @property
    def identity(self) -> CacheIdentity:
        parts, scan = self.parts, None
        eviction = parts.eviction.settings if parts.eviction else None
        if parts.scan and self.scan:
            # Where the store is mapped from changes no result.
            scan = replace(parts.scan.settings, scan_from=self.scan.start, scan_dir=None)
        weights, kv = self.weights.value, parts.kv.settings
        return CacheIdentity(weights, self.model_spec, kv, eviction, scan, self.device, self.dtype)

    def empty_cache(self) -> PagedCache:
        return PagedCache(self._empty_store(), self.identity)

    def checked(self, cache: Any) -> PagedCache:
        """Refuses a cache that this model would not have written."""
        if not isinstance(cache, PagedCache):
            raise AccelError(
                f"this model cannot use a {type(cache).__name__}; "
                "pass accel.new_cache(model), or none"
            )
        if cache.identity is None or cache.identity == self.identity:
            return cache
        cache.identity.check_settings(self.identity)
        if any(cache.store.lengths):
            raise AccelError(
                "the cache was filled by a model with other weights or another config; "
                "call cache.reset() first"
            )
        cache.store, cache.identity = self._empty_store(), self.identity
        cache.reset()
        return cache

    def check_context(self, tokens: int) -> None:
        if tokens > (context := self.model_spec.context):
            raise AccelError(
                f"the input is {tokens} tokens long, past the model's context of {context}"
            )

    def _empty_store(self) -> KVStore:
        if eviction := self.parts.eviction:
            heads = self.model_spec.query_heads
            return EvictingStore(self.specs, self.device, eviction.policy, eviction.rule, heads)
        if self.scan:
            return ScanningStore(self.specs, self.device, self.scan)
        return KVStore(self.specs, self.device)
