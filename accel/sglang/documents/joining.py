"""Puts a request's documents into the radix cache, before the scheduler admits it.

So SGLang treats them as any cached prefix: it counts, shares and evicts their pages.
"""

import itertools
import json
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from sglang.srt.managers.scheduler_components.prefill_admission import AddReqResult
from sglang.srt.mem_cache.base_prefix_cache import InsertParams
from sglang.srt.mem_cache.kv.alloc.demand import KVDemand
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.runtime_context import get_parallel

from accel.errors import first_line
from accel.io.document_folder import DocumentFolder, key_of
from accel.io.tensor_files import Contents
from accel.probe.configs import bos_of
from accel.runtime.documents import check_movable
from accel.sglang.document_marks import Marks
from accel.sglang.documents.reading import read
from accel.sglang.host import sink_key
from accel.sglang.packed_method import Packed
from accel.sglang.plan import Plan
from accel.utils.digests import digest_of
from kvcache.documents.readings import Reading, readings_of
from kvcache.documents.rows import DocumentWriter, Tensors, placed
from kvcache.quantization.codecs import PAGE_TOKENS

logger = logging.getLogger(__name__)


class _Job(NamedTuple):
    """Each of its `steps` takes about as long as a chunk of a prefill."""

    request: Any
    steps: Iterator[None]


class Documents:
    """The public methods are hooks. One request is prepared at a time, in the scheduler's order."""

    def __init__(self, plan: Plan) -> None:
        assert plan.documents
        self._plan, self._folder = plan, DocumentFolder(plan.documents.folder, plan.documents.gb)
        self._job: _Job | None = None
        self._weights: str | None = None

    def attach(self, result: None, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        runner = scheduler.tp_worker.model_runner
        self._scheduler, self._model, self._config = scheduler, runner.model, runner.model_config
        self._pool, self._layers = runner.token_to_kv_pool.shared, runner.token_to_kv_pool.layers
        self._ropes = [layer.rope for layer in self._layers.observed.layers]
        check_movable(self._layers.observed)
        self._weights = self._checksum()

    def hold_back(
        self, original: Callable[..., Any], adder: Any, request: Any, **kwargs: Any
    ) -> Any:
        """Admits nothing more until the request's documents are its cached prefix."""
        if request.prefix_len >= _joined_tokens(request):
            return original(adder, request, **kwargs)
        self._job = self._job or _Job(request, self._prepare(request))
        return AddReqResult.OTHER

    def advance(self, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        if not (job := self._job):
            return
        self._job = None
        if not any(request is job.request for request in scheduler.waiting_queue):
            return
        scheduler.wait_for_launched_forward()
        try:
            self._job = job if next(job.steps, True) is None else None
        except Exception as error:  # such as a GPU's lack of memory, which must not end the server
            _give_up(job.request, first_line(error))

    def after_update(self, *args: Any, **kwargs: Any) -> None:
        self._job = self._weights = None

    def _prepare(self, request: Any) -> Iterator[None]:
        marks, ids = Marks.of(request), list(request.origin_input_ids)
        assert marks
        self._weights = self._weights or self._checksum()
        owner = (self._weights, request.cache_salt, marks.own_key)
        first, *others = (ids[a:b] for a, b in itertools.pairwise([0, *marks.ends]))
        bos = bos_of(self._config.hf_config)
        parts = [[Reading(first, 0)], *(readings_of(x, bos, first[0] == bos) for x in others)]
        rows, count, fresh = list[Tensors](), _joined_tokens(request), 0
        for readings, (start, end) in zip(parts, itertools.pairwise([0, *marks.ends]), strict=True):
            found = self._folder.get(key := key_of("served", *owner, readings))
            if not _on_all_ranks(bool(found)):
                # The first part never moves, and is kept as it was computed.
                ropes = self._ropes if rows else [None] * len(self._ropes)
                writer = DocumentWriter(ropes, not rows or self._plan.methods.kv.is_exact)
                yield from read(self._model, self._layers, readings, writer, not rows)
                self._folder.put(key, found := Contents({}, writer.tensors))
                fresh += max(0, min(end, count) - start)
            assert found
            rows.append(found.tensors)
        while (slots := self._allocate(count)) is None:
            yield
        self._insert(request, slots, rows, len(first))
        if not request.retracted_stain:
            # What has just been read was not cached.
            request.cached_tokens = min(request.cached_tokens, -fresh)
        request.init_next_round_input(self._scheduler.tree_cache)
        if request.prefix_len < count:
            _give_up(request, "SGLang does not take them as its prefix")

    def _allocate(self, tokens: int) -> torch.Tensor | None:
        """Slots `[tokens]` in whole pages, unless running requests hold too many."""
        tree, allocator = self._scheduler.tree_cache, self._scheduler.token_to_kv_pool_allocator
        if allocator.available_size() + tree.evictable_size() < tokens:
            return None
        tree.evict_for_alloc(KVDemand(tokens))
        slots: torch.Tensor | None = allocator.alloc(tokens)
        return slots

    def _insert(self, request: Any, slots: torch.Tensor, rows: list[Tensors], first: int) -> None:
        like = slots.new_empty(0, dtype=self._config.dtype)

        def rows_of(layer: int) -> list[torch.Tensor]:
            parts = [placed(rows[:1], layer, None, 0, like)]
            parts += [placed(rows[1:], layer, self._ropes[layer], first, like)] if rows[1:] else []
            return [torch.cat(side)[: len(slots)] for side in zip(*parts, strict=True)]

        try:
            key = sink_key(request, self._layers.specs[0].format.sinks, has_documents=True)
            self._pool.write_prefix(slots[::PAGE_TOKENS] // PAGE_TOKENS, rows_of, key)
        except BaseException:
            self._scheduler.token_to_kv_pool_allocator.free(slots)
            raise
        # The tree frees the pages that it has already.
        tokens = request.origin_input_ids[: len(slots)]
        prefix = RadixKey(tokens, request.extra_key, cache_salt=request.cache_salt)
        self._scheduler.tree_cache.insert(InsertParams(key=prefix, value=slots))

    def _checksum(self) -> str:
        """Of all that decides this rank's K and V. Long documents read their own earlier pages."""
        model, parallel = self._model, get_parallel()
        methods = (getattr(module, "quant_method", None) for module in model.modules())
        packed = [x for method in methods if isinstance(method, Packed) for x in method.tensors()]
        config = self._config.hf_config.to_dict() | {"_name_or_path": ""}
        place = (parallel.tp_rank, parallel.tp_size, self._config.dtype, self._plan.methods.kv)
        adapters = self._layers.adapters and self._layers.adapters.digest
        described = json.dumps([config, place, adapters], sort_keys=True, default=str)
        return digest_of([*model.parameters(), *packed], described.encode())


def _joined_tokens(request: Any) -> int:
    """SGLang caches whole pages, so the last document's end is read with the question."""
    if not (marks := Marks.of(request)):
        return 0
    return min(marks.ends[-1], len(request.origin_input_ids) - 1) // PAGE_TOKENS * PAGE_TOKENS


def _give_up(request: Any, reason: str) -> None:
    logger.warning("accel: a request's documents are read as one prompt, since %s", reason)
    marks = Marks.of(request)
    assert marks
    request.extra_key, request.cached_tokens = marks.own_key or None, max(0, request.cached_tokens)


def _on_all_ranks(is_true: bool) -> bool:
    """Ranks read together, or none does."""
    if get_parallel().tp_size == 1:
        return is_true
    flag = torch.tensor(int(is_true))
    group = get_parallel().tp_group.cpu_group
    torch.distributed.all_reduce(flag, torch.distributed.ReduceOp.MIN, group)
    return bool(flag)
