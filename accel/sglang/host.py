"""The plugin's state in one scheduler process. The public methods are hooks."""

import functools
import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from accel.errors import warn
from accel.runtime.kernel_checks import check_pages
from accel.sglang import eviction, scoring, sizing
from accel.sglang.attuner import Attuner
from accel.sglang.cpu import fused, weights
from accel.sglang.document_marks import Marks
from accel.sglang.drafts.self_drafts import exits_of
from accel.sglang.layers import RankLayers
from accel.sglang.lora.steps import adapters_for
from accel.sglang.modules import body_of, join_tied
from accel.sglang.plan import Plan
from accel.sglang.pool import Pool, WindowedPool
from accel.sglang.recurrent import scoring as recurrent_scoring
from kvcache.pool.shared import SharedPool
from kvcache.sparse.scanner import Scanner

logger = logging.getLogger(__name__)


def sink_key(request: Any, sinks: int, has_documents: bool) -> Hashable:
    """A joined prefix starts as a plain one does, and must not push its sinks out of the bank."""
    namespace = request.extra_key
    if has_documents and (marks := Marks.of(request)) and marks.ends[0] >= sinks:
        namespace = marks.own_key or None
    return namespace, request.cache_salt, *request.full_untruncated_fill_ids[:sinks]


class Host:
    _model: Any
    _layers: RankLayers
    _layout: sizing.Layout
    _pool: SharedPool
    _scanner: Scanner | None
    _attuner: Attuner | None

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._generations: dict[int, int] = {}
        self.scheduling = eviction.Scheduling(eviction.pool_rule(plan))
        self._is_empty = True
        self._has_old_means = self._has_old_tiles = self._has_missed_sinks = False

    def adopt_weights(self, result: None, runner: Any) -> None:
        if runner.is_draft_worker:
            return
        self._model = runner.model
        join_tied(runner.model)
        weights.tile(runner.model)
        fused.fuse(runner.model, exits_of(self._plan))

    def with_dense_weights(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with weights.dense(self._model):
            return original(*args, **kwargs)

    def size_pool(self, configurator: Any, memory_before_load: int) -> tuple[Any, None]:
        self._model, config = configurator.model, configurator.model_config
        self._layers = layers = RankLayers(self._plan, self._model, config)
        self._layout = sizing.layout(self._plan, layers, configurator, memory_before_load)
        for spec, group in zip(layers.specs, layers.groups, strict=True):
            check_pages(
                [spec], group, config.dtype, layers.device, bool(layers.policy), layers.scan
            )
        return self._layout.pool_config(), None

    def build_pool(self, original: Callable[..., Any], configurator: Any, **kwargs: Any) -> Any:
        """A draft model of SGLang's own keeps SGLang's pool."""
        if configurator.is_draft_worker:
            return original(configurator, **kwargs)
        kind = WindowedPool if self._layout.windowed else Pool
        pool = kind(self._layout, configurator.kv_cache_dtype, configurator.device)
        self._pool, self._scanner, self._attuner = pool.shared, pool.scanner, pool.attuner
        if pool.evictor:
            self.scheduling.evictor = pool.evictor
        return pool

    def limit_prefix(self, max_tokens: int, request: Any, length: int) -> int:
        """Limit prefix reuse. A cached prefix is only usable while its sinks are in the bank."""
        if (max_shared := self.scheduling.max_shared(request)) is not None:
            max_tokens = min(max_tokens, max_shared)
        bank = self._pool.sinks
        if bank is None or self._sink_key(request) in bank:
            return max_tokens
        if bank.is_full and not self._has_missed_sinks:
            self._has_missed_sinks = True
            logger.warning(
                "accel: prompts start in more than %d ways; only the latest can reuse a prefix",
                bank.slots,
            )
        return 0

    def run(
        self, original: Callable[..., Any], worker: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Wrap one forward pass. A verify pass has `batch=None`."""
        if worker.is_draft_worker:
            return original(worker, batch, *args, **kwargs)
        self._apply_weight_update()
        self._is_empty = False
        is_prefill = batch is not None and batch.forward_mode.is_extend()
        starting = self._admit(batch) if is_prefill else []
        context: AbstractContextManager[None] = nullcontext()
        if is_prefill and (steps := self._scoring_steps(batch)):
            context = self._in_steps(worker.model_runner, steps)
        elif self._plan.methods.eviction:
            context = self.scheduling.around()
        with context:
            result = original(worker, batch, *args, **kwargs)
        if self._pool.sinks:
            for request in starting:
                self._pool.sinks.save(self._sink_key(request), request.kv.req_pool_idx)
        return result

    def keep_private(self, original: Callable[..., None], request: Any, tree_cache: Any) -> None:
        """Keep a request out of the radix cache until it ends, if it may evict or is being scored.

        Sharing would swap a scored request's pages for any that a prefill has written for the same
        tokens.
        """
        was_skipped = request.skip_radix_cache_insert
        is_private = self.scheduling.may_evict(request) or self._decoded_from(request) is not None
        request.skip_radix_cache_insert = was_skipped or is_private
        original(request, tree_cache)
        request.skip_radix_cache_insert = was_skipped

    def release_indexes(self, request: Any, *args: Any, **kwargs: Any) -> None:
        if self._scanner:
            self._scanner.forget(request.kv.req_pool_idx)

    def after_flush(self, succeeded: bool, *args: Any, **kwargs: Any) -> None:
        if succeeded:
            self._is_empty = True
            self._forget_sinks()

    def after_update(self, *args: Any, **kwargs: Any) -> None:
        self._forget_sinks()
        self._has_old_tiles = self._plan.is_cpu
        self._has_old_means = self._layers.is_probed
        if self._plan.methods.kv.is_calibrated:
            warn("the bundle was calibrated on the old weights; kv4-rl needs no calibration")

    def _admit(self, batch: Any) -> list[Any]:
        """Set up the rows that have a new request. Return the requests that write sinks now."""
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
                if self._attuner:
                    self._attuner.admit(row, request)
            # Sinks are keyed by token ids, which do not identify overridden embeddings.
            if cached < sinks <= cached + count and request.positional_embed_overrides is None:
                starting.append(request)
        return starting

    def _decoded_from(self, request: Any) -> int | None:
        """The first scored position at which a prefill's logits would differ from decoding's."""
        if (first := scoring.first_scored(request)) is None:
            return None
        methods = self._plan.methods
        if not methods.kv.is_exact or methods.early_exit or self.scheduling.may_evict(request):
            return first
        return max(first, self._layers.scan.start - 1) if self._layers.scan else None

    def _scoring_steps(self, batch: Any) -> list[scoring.Step]:
        """Empty if a single prefill is enough."""
        starts = [self._decoded_from(request) for request in batch.reqs]
        if all(start is None for start in starts):
            return []
        return scoring.steps_of(batch, starts)

    def _in_steps(self, runner: Any, steps: list[scoring.Step]) -> AbstractContextManager[None]:
        if attention := getattr(runner.attn_backend, "full_attn_backend", None):
            return recurrent_scoring.in_steps(attention, steps)
        around = functools.partial(self._around_step, runner)
        return scoring.in_steps(*body_of(self._model), steps, around)

    @contextmanager
    def _around_step(self, runner: Any, step: scoring.Step) -> Iterator[None]:
        context: AbstractContextManager[None] = nullcontext()
        if self._plan.methods.eviction:
            context = self.scheduling.around_step(step.rows, step.lengths, step.counts, True)
        with context, adapters_for(runner.lora_manager, step.rows, step.counts):
            runner.attn_backend.begin_step(step.mode, step.rows, step.lengths, step.counts)
            yield

    def _sink_key(self, request: Any) -> Hashable:
        return sink_key(request, self._layers.specs[0].format.sinks, bool(self._plan.documents))

    def _forget_sinks(self) -> None:
        if self._pool.sinks:
            self._pool.sinks.clear()

    def _apply_weight_update(self) -> None:
        """Deferred to the next forward pass, since one weight update may arrive in many parts."""
        if self._has_old_tiles:
            weights.refresh(self._model)
            self._has_old_tiles = False
        # Cached K and V are centred on the old means, so those stay until the pool is empty.
        if self._has_old_means and self._is_empty:
            self._layers.renew_means()
            self._has_old_means = False
