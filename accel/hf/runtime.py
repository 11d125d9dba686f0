"""accel's state for a loaded model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from accel.compression.stages.kv import KVPart
from accel.config.kv import KVSettings
from accel.errors import AccelError
from accel.hf.cache import ModelReference, PagedCache
from accel.hf.cache_identity import CacheIdentity, Checksum
from accel.hf.recurrent_state import RecurrentStates
from accel.hf.stats import Stats
from accel.probe.anatomy import Anatomy
from accel.probe.configs import text_config
from accel.probe.model_spec import ModelSpec
from accel.resolve import Parts
from drafters.base import Source
from drafters.control.estimates import Estimates
from drafters.self_drafting.tide.exits import Exits
from kvcache.eviction.store import EvictingStore
from kvcache.layer import LayerSpec
from kvcache.sparse.index import Scan
from kvcache.sparse.store import ScanningStore
from kvcache.store import KVStore
from quant.weights import Weight


@dataclass
class Runtime:
    """accel's state for one loaded model.

    Attributes:
        specs, devices: for each layer that stores K and V.
        device: where the inputs go.
        parts: its settings, with their transforms and scorer.
        is_private: whether it comes from a bundle that only its owner may read.
        sources: where drafts come from, by name. Without any, transformers' own loop decodes.
        is_split: whether its parts lie on several devices.
        graphs: its `Graphs`, if decode steps run in CUDA graphs.
        exits: its routers, if tokens may leave early.
        bypasses_adapters: as in its `Settings`.
    """

    model: Any = field(repr=False)
    anatomy: Anatomy = field(repr=False)
    specs: list[LayerSpec]
    devices: list[torch.device]
    device: torch.device
    weight_dtype: torch.dtype
    weights: Checksum
    parts: Parts = field(default_factory=lambda: Parts(KVPart(KVSettings())))
    scan: Scan | None = None
    is_private: bool = False
    sources: dict[str, Source] = field(default_factory=dict)
    estimates: Estimates = field(default_factory=Estimates)
    stats: Stats | None = None
    is_split: bool = False
    graphs: Any = None
    exits: Exits | None = None
    bypasses_adapters: str | None = None

    @property
    def model_spec(self) -> ModelSpec:
        return self.anatomy.spec

    @property
    def dtype(self) -> torch.dtype:
        return self.dtype_on(self.device)

    @property
    def like(self) -> torch.Tensor:
        """An empty tensor of the activations' dtype and device."""
        return torch.empty(0, dtype=self.dtype, device=self.device)

    @property
    def depth(self) -> int:
        return int(text_config(self.anatomy.config).num_hidden_layers)

    @property
    def body(self) -> Any:
        """The model without its head."""
        return self.module(self.anatomy.body)

    def module(self, name: str) -> Any:
        return self.model.get_submodule(name)

    def blocks(self) -> Any:
        """The decoder layers."""
        if not self.anatomy.blocks:
            raise AccelError("a block drafter needs a model with one list of layers; use 'lookup'")
        return self.module(self.anatomy.blocks)

    def dtype_on(self, device: torch.device) -> torch.dtype:
        """The activations' dtype."""
        return torch.float32 if device.type == "cpu" else self.weight_dtype

    @property
    def identity(self) -> CacheIdentity:
        parts, scan = self.parts, None
        eviction = parts.eviction.settings if parts.eviction else None
        if parts.scan and self.scan:
            # Where the store is mapped from changes no result.
            scan = replace(parts.scan.settings, scan_from=self.scan.start, scan_dir=None)
        weights, kv = self.weights.value, parts.kv.settings
        exits = parts.exits.settings if parts.exits else None
        methods = (kv, eviction, scan, exits)
        return CacheIdentity(weights, self.model_spec, *methods, self.device, self.dtype)

    def empty_cache(
        self, specs: Sequence[LayerSpec] = (), skipped: Sequence[int] = ()
    ) -> PagedCache:
        """The arguments are a `KVStore`'s, if they are not the model's own."""
        cache = PagedCache(self._empty_store(specs or self.specs, skipped), self.identity)
        cache.model = ModelReference(self.model)
        return self.with_states(cache)

    def with_states(self, cache: PagedCache) -> PagedCache:
        cache.states = RecurrentStates() if self.anatomy.recurrent else None
        return cache

    def checked(self, cache: Any) -> PagedCache:
        """Refuses a cache that this model would not have written."""
        if not isinstance(cache, PagedCache):
            raise AccelError(
                f"this model cannot use a {type(cache).__name__}; "
                "pass accel.new_cache(model), or none"
            )
        if cache.composition and (adapter := cache.composition.adapter):
            self._check_adapter(adapter)
        if cache.identity is None:
            return cache
        if cache.identity == self.identity:
            cache.model = (
                cache.model if cache.model and cache.model() else ModelReference(self.model)
            )
            return cache
        cache.identity.check_settings(self.identity)
        if any(cache.store.lengths):
            raise AccelError(
                "the cache was filled by a model with other weights or another config; "
                "call cache.reset() first"
            )
        cache.store, cache.identity = self._empty_store(self.specs), self.identity
        cache.model = ModelReference(self.model)
        cache.reset()
        return cache

    def check_context(self, tokens: int) -> None:
        if tokens > (context := self.model_spec.context):
            raise AccelError(
                f"the input is {tokens} tokens long, past the model's context of {context}"
            )

    def _check_adapter(self, digest: str) -> None:
        if digest != (self.parts.documents and self.parts.documents.digest):
            raise AccelError("the cache was composed with adapters that this model does not have")
        if self.bypasses_adapters:
            raise AccelError(f"a cache with adapters does not go with {self.bypasses_adapters}")

    def _empty_store(self, specs: Sequence[LayerSpec], skipped: Sequence[int] = ()) -> KVStore:
        if eviction := self.parts.eviction:
            heads = self.model_spec.full_attention("evict").query_heads
            return EvictingStore(specs, self.devices, eviction.policy, eviction.rule, heads)
        if self.scan:
            return ScanningStore(specs, self.device, self.scan)
        return KVStore(specs, self.devices, skipped)


def runtime_of(model: Any) -> Runtime:
    if not isinstance(runtime := getattr(model, "_accel", None), Runtime):
        raise AccelError(f"this {type(model).__name__} did not come from accel.load")
    return runtime


def tables_of(model: Any) -> tuple[Weight, Weight]:
    """The embedding and the output head."""
    tables = [
        getattr(x, "matrix", None)
        for x in (model.get_input_embeddings(), model.get_output_embeddings())
    ]
    if tables[0] is None or tables[1] is None:
        raise AccelError("a drafter needs a plain embedding and head; use draft='lookup'")
    return tables[0], tables[1]
