"""What accel keeps for a model, and for one pass through it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from accel.errors import AccelError
from accel.eviction.choice import Eviction
from accel.hf.cache import PagedCache
from accel.hf.cache_identity import CacheIdentity, Checksum
from accel.hf.stats import Stats
from accel.io.bundle import Bundle
from accel.io.model_spec import ModelSpec
from accel.options import KVSettings, ScanSettings
from drafters.base import Source
from drafters.control.experience import Experience
from kvcache.eviction.score_buffer import ScoreBuffer
from kvcache.eviction.store import EvictingStore
from kvcache.layer import LayerSpec, Mode
from kvcache.sparse.index import Scan
from kvcache.sparse.store import ScanningStore
from kvcache.store import KVStore

# Sees a layer's index, its queries, keys and values `[tokens, heads, dim]` after RoPE, and
# attention's input `[tokens, hidden]`.
Observer = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], None]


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
    def notebook(self) -> ScoreBuffer | None:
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
        dtype: that of the activations.
        bundle, draft: the bundle and the option that it was loaded with.
        probe: the ids that uncalibrated means are taken from, if they are in use.
        sources: where drafts come from, by name. Without any, transformers' own loop decodes.
    """

    model_spec: ModelSpec
    specs: list[LayerSpec]
    device: torch.device
    dtype: torch.dtype
    weight_dtype: torch.dtype
    weights: Checksum
    settings: KVSettings = field(default_factory=KVSettings)
    eviction: Eviction | None = None
    scan: Scan | None = None
    scan_settings: ScanSettings | None = None
    bundle: Bundle | None = None
    draft: str | None = None
    probe: list[int] | None = None
    sources: dict[str, Source] = field(default_factory=dict)
    experience: Experience = field(default_factory=Experience)
    stats: Stats | None = None

    @property
    def identity(self) -> CacheIdentity:
        eviction = self.eviction.settings if self.eviction else None
        scan = (self.scan.bits, self.scan.keys, self.scan.start) if self.scan else None
        return CacheIdentity(
            self.weights.value,
            self.model_spec,
            self.settings,
            eviction,
            scan,
            self.device,
            self.dtype,
        )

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
        if own := self.eviction:
            return EvictingStore(self.specs, self.device, own.policy, own.rule)
        if self.scan:
            return ScanningStore(self.specs, self.device, self.scan)
        return KVStore(self.specs, self.device)
