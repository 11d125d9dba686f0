"""The plugin's state in one scheduler process. The public methods are hooks."""

import functools
import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from sglang.srt.model_executor.model_runner_components.cuda_graph_setup import GraphCapture

from accel.errors import warn
from accel.runtime.kernel_checks import check_pages
from accel.sglang import eviction, scoring, sizing
from accel.sglang.cpu import fused, weights
from accel.sglang.layers import RankLayers
from accel.sglang.observed import body_of
from accel.sglang.plan import Plan
from accel.sglang.pool import Pool
from kvcache.pool.shared import SharedPool
from kvcache.sparse.scanner import Scanner
from quant.kernels import backends

logger = logging.getLogger(__name__)


def capture_unless_broken(original: Callable[..., Any], *, model_runner: Any, **named: Any) -> Any:
    """A hook. The references read lengths back to the host, which no graph can capture."""
    if backends.broken_reason(next(model_runner.model.parameters()).device):
        return GraphCapture(runner=None, memory_phase="decode", memory_usage_gb=0, capture_time=0)
    return original(model_runner=model_runner, **named)


class Host:
    _model: Any
    _layers: RankLayers
    _layout: sizing.Layout
    _pool: SharedPool
    _scanner: Scanner | None

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._generations: dict[int, int] = {}
        self.scheduling = eviction.Scheduling(eviction.pool_rule(plan))
        self._is_empty = True
        self._has_old_means = self._has_old_tiles = self._has_missed_sinks = False

    def adopt_weights(self, result: None, runner: Any) -> None:
        self._model = runner.model
        weights.tile(runner.model)
        fused.fuse(runner.model)

    def with_dense_weights(self, original: Callable[..., Any], *given: Any, **named: Any) -> Any:
        with weights.dense(self._model):
            return original(*given, **named)

    def size_pool(self, configurator: Any, memory_before_load: int) -> tuple[Any, None]:
        self._model, config = configurator.model, configurator.model_config
        self._layers = own = RankLayers(self._plan, self._model, config)
        self._layout = sizing.layout(self._plan, own, configurator, memory_before_load)
        group = own.query_heads // own.specs[0].heads
        check_pages(own.specs, group, config.dtype, own.device, bool(own.policy), own.scan)
        return self._layout.pool_config(), None

    def build_pool(self, configurator: Any, **unused: Any) -> Pool:
        pool = Pool(self._layout, configurator.kv_cache_dtype, configurator.device)
        self._pool, self._scanner = pool.shared, pool.scanner
        if pool.evictor:
            self.scheduling.evictor = pool.evictor
        return pool

    def limit_prefix(self, most_tokens: int, request: Any, length: int) -> int:
        """A cached prefix is of use only while its sinks are kept too."""
        if (most_shared := self.scheduling.most_shared(request)) is not None:
            most_tokens = min(most_tokens, most_shared)
        bank = self._pool.sinks
        if bank is None or self._sink_key(request) in bank:
            return most_tokens
        if bank.is_full and not self._has_missed_sinks:
            self._has_missed_sinks = True
            logger.warning(
                "accel: prompts start in more than %d ways; only the latest can reuse a prefix",
                bank.slots,
            )
        return 0

    def run(
        self, original: Callable[..., Any], worker: Any, batch: Any, *given: Any, **named: Any
    ) -> Any:
        """One forward. A verification comes without `batch`."""
        self._follow_weights()
        self._is_empty = False
        is_prefill = batch is not None and batch.forward_mode.is_extend()
        starting = self._admit(batch) if is_prefill else []
        context: AbstractContextManager[None] = nullcontext()
        if is_prefill and (steps := self._scoring_steps(batch)):
            around = functools.partial(self._around_step, worker.model_runner.attn_backend)
            context = scoring.in_steps(body_of(self._model), steps, around)
        elif self._plan.methods.eviction:
            context = self.scheduling.around(batch, *given[:1])
        with context:
            result = original(worker, batch, *given, **named)
        if self._pool.sinks:
            for request in starting:
                self._pool.sinks.save(self._sink_key(request), request.kv.req_pool_idx)
        return result

    def keep_private(self, original: Callable[..., None], request: Any, tree_cache: Any) -> None:
        """Some requests share their pages only once they have ended.

        One may yet evict. Another is being scored, and sharing would swap its pages for any that
        a prefill has written for the same tokens.
        """
        was_barred = request.skip_radix_cache_insert
        is_private = self.scheduling.may_evict(request) or self._decoded_from(request) is not None
        request.skip_radix_cache_insert = was_barred or is_private
        original(request, tree_cache)
        request.skip_radix_cache_insert = was_barred

    def release_indexes(self, request: Any, *unused: Any, **more: Any) -> None:
        if self._scanner:
            self._scanner.forget(request.kv.req_pool_idx)

    def note_flush(self, succeeded: bool, *unused: Any, **more: Any) -> None:
        if succeeded:
            self._is_empty = True
            self._forget_sinks()

    def note_new_weights(self, *unused: Any, **more: Any) -> None:
        self._forget_sinks()
        self._has_old_tiles = self._plan.is_cpu
        self._has_old_means = self._layers.is_probed
        if self._plan.methods.kv.is_calibrated:
            warn("the bundle was calibrated on the old weights; kv4-rl needs no calibration")

    def _admit(self, batch: Any) -> list[Any]:
        """Sets up the rows that have changed hands. Returns the requests that now write sinks."""
        generations = batch.req_to_token_pool.req_generation
        sinks, starting = self._layers.specs[0].format.sinks, []
        for request, cached, count in zip(
            batch.reqs, batch.prefix_lens, batch.extend_lens, strict=True
        ):
            row = request.kv.req_pool_idx
            if self._generations.get(row) != (generation := int(generations[row])):
                self._generations[row] = generation
                self._pool.admit(row, cached, self._sink_key(request))
                self.scheduling.admit(batch, request, cached)
            # Sinks go by their token ids, which say nothing of embeddings put in their place.
            if cached < sinks <= cached + count and request.positional_embed_overrides is None:
                starting.append(request)
        return starting

    def _decoded_from(self, request: Any) -> int | None:
        """From where on a prefill would give this request other logits than decoding does."""
        if (first := scoring.first_scored(request)) is None:
            return None
        if not self._plan.methods.kv.is_exact or self.scheduling.may_evict(request):
            return first
        return max(first, self._layers.scan.start - 1) if self._layers.scan else None

    def _scoring_steps(self, batch: Any) -> list[scoring.Step]:
        """Empty, if one prefill will do."""
        starts = [self._decoded_from(request) for request in batch.reqs]
        if all(start is None for start in starts):
            return []
        return scoring.steps_of(batch, starts)

    @contextmanager
    def _around_step(self, backend: Any, step: scoring.Step) -> Iterator[None]:
        sizes = (step.rows, step.lengths, step.counts)
        with (
            self.scheduling.around_step(*sizes, True)
            if self._plan.methods.eviction
            else nullcontext()
        ):
            backend.begin_step(step.mode, *sizes)
            yield

    def _sink_key(self, request: Any) -> Hashable:
        sinks = self._layers.specs[0].format.sinks
        return request.extra_key, request.cache_salt, *request.full_untruncated_fill_ids[:sinks]

    def _forget_sinks(self) -> None:
        if self._pool.sinks:
            self._pool.sinks.clear()

    def _follow_weights(self) -> None:
        """Waits for a forward, since one update may come in many parts."""
        if self._has_old_tiles:
            weights.refresh(self._model)
            self._has_old_tiles = False
        # Stored rows are relative to the old means, which stay right for them.
        if self._has_old_means and self._is_empty:
            self._layers.renew_means()
            self._has_old_means = False
