"""Adapts our pool to the `KVCache` interface of SGLang's allocator and scheduler."""

import functools
from typing import Any, NoReturn

import torch
from sglang.srt.constants import GPU_MEMORY_TYPE_KV_CACHE
from sglang.srt.mem_cache.base_swa_memory_pool import BaseSWAKVPool
from sglang.srt.mem_cache.memory_pool import KVCache
from sglang.srt.runtime_context import get_exec, get_schedule

from accel.errors import warn
from accel.sglang.attuner import Attuner
from accel.sglang.sizing import Layout
from kvcache.eviction.pooled import PoolEvictor
from kvcache.pool.shared import SharedPool
from kvcache.quantization.codecs import MAX_DECODE_TOKENS, PAGE_TOKENS
from kvcache.sparse.scanner import Scanner


class Pool(KVCache):
    """Only our backend reads and writes it. `dtype` is that of the model's keys."""

    def __init__(self, layout: Layout, dtype: torch.dtype, device: str) -> None:
        tokens, specs = layout.capacity.tokens, layout.layers.specs
        policy, scan, place = layout.layers.policy, layout.layers.scan, torch.device(device)
        saves_memory = get_exec().features.enable_memory_saver
        super().__init__(tokens, PAGE_TOKENS, dtype, len(specs), device, saves_memory)
        self.layers = layout.layers
        self.head_num, self.head_dim = specs[0].heads, specs[0].dim
        region = functools.partial(self.memory_saver_adapter.region, GPU_MEMORY_TYPE_KV_CACHE)
        self.shared = SharedPool(
            specs, layout.capacity, layout.columns, place, bool(policy), region, layout.windowed
        )
        sizes = (layout.layers.query_heads, layout.capacity.requests + 1)
        self.evictor = PoolEvictor(self.shared, policy, layout.rule, *sizes) if policy else None
        self.scanner = Scanner(specs, scan, warn) if scan else None
        self.attuner = None
        if part := layout.layers.adapters:
            # A batch's tokens all have pages, but for a graph's padding.
            rows, like = layout.capacity.requests + 1, torch.empty(0, dtype=dtype, device=place)
            most = max(2 * tokens + rows * MAX_DECODE_TOKENS, get_schedule().chunked_prefill_size)
            self.attuner = Attuner(part, layout.layers.attentions, rows, most, like)
        self._finalize_allocation_log(tokens)

    def get_kv_size_bytes(self) -> int:
        return self.shared.nbytes

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("this feature of SGLang needs rows of floats, not accel's pages")

    # Drafts are chains, so accepted tokens are already in place and never need moving.
    get_key_buffer = get_value_buffer = get_kv_buffer = set_kv_buffer = move_kv_cache = _refuse


class WindowedPool(Pool, BaseSWAKVPool):
    """SGLang allocates the sliding-window layers' pages apart, and frees them behind the window."""

    def __init__(self, layout: Layout, dtype: torch.dtype, device: str) -> None:
        super().__init__(layout, dtype, device)
        self.size_swa = layout.capacity.window_pages * PAGE_TOKENS
        self.full_kv_pool = self.swa_kv_pool = None

    @property
    def full_to_swa_index_mapping(self) -> torch.Tensor:
        return self.shared.window_slots

    def register_mapping(self, full_to_swa_index_mapping: torch.Tensor) -> None:
        self.shared.window_slots = full_to_swa_index_mapping

    def translate_loc_from_full_to_swa(self, kv_indices: torch.Tensor) -> torch.Tensor:
        """`kv_indices` is slots `[n]`."""
        return self.shared.window_slots[kv_indices]

    get_state_buf_infos = Pool._refuse
