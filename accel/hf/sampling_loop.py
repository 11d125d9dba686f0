"""What accel changes about transformers' own sampling loop."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList

from accel.hf import processors
from accel.hf.cache import PagedCache
from accel.hf.graphs.runner import obstacle_of
from accel.hf.runtime import Runtime
from kvcache.eviction.store import EvictingStore
from kvcache.store import KVStore
from quant.transfers import Download


def sample(
    loop: Callable[[Any], Any],
    runtime: Runtime,
    cache: Any,
    ids_device: torch.device,
    logits_processors: Any,
    criteria: Any,
) -> Any:
    """Runs the loop, which takes the stopping criteria."""
    if not isinstance(cache, PagedCache):
        return loop(criteria)
    store, cache.is_decoding = cache.evicting, True
    cache.may_run_ahead = ids_device == runtime.device and _may_run_ahead(
        runtime, cache, logits_processors, criteria
    )
    try:
        if cache.may_run_ahead:
            # Transformers records its events on the current device, wherever the model is.
            with torch.cuda.device(runtime.device):
                result = loop(noting := _NotingCriteria(criteria))
            noting.take_back_draws(getattr(result, "sequences", result))
            return result
        # Without an end token, transformers lets a stopped row write on.
        pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        return loop(_FinishingCriteria(criteria, store) if store and pads else criteria)
    finally:
        cache.is_decoding = cache.may_run_ahead = False
        if store:
            store.resume()


def _may_run_ahead(
    runtime: Runtime, cache: PagedCache, logits_processors: Any, criteria: Any
) -> bool:
    """Whether the host may launch a step before it knows if the last one ended the text.

    The GPU then never waits for it. The one step too many must be undone without a trace.
    """
    if (
        not runtime.graphs
        or obstacle_of(runtime)
        or type(cache.store) is not KVStore
        or cache.states
    ):
        return False
    if any(type(criterion) not in (EosTokenCriteria, MaxLengthCriteria) for criterion in criteria):
        return False
    limit, length = runtime.anatomy.limit, criteria.max_length
    fits = not limit or (length and cache.get_seq_length() + length <= limit)
    return bool(fits) and all(map(processors.may_run_ahead, logits_processors))


class _NotingCriteria(StoppingCriteriaList):
    """Notes the random generator's state after the last two steps."""

    def __init__(self, criteria: Any) -> None:
        super().__init__(criteria)
        self._states: deque[torch.Tensor] = deque(maxlen=2)
        self._columns = 0

    def __call__(self, input_ids: torch.Tensor, scores: Any, **keywords: Any) -> torch.Tensor:
        self._states.append(torch.cuda.get_rng_state(input_ids.device))
        self._columns = input_ids.shape[1]
        stops: torch.Tensor = super().__call__(input_ids, scores, **keywords)
        return stops

    def take_back_draws(self, ids: torch.Tensor) -> None:
        """If `ids` `[batch, columns]` lack the last step, later draws are as if it had not run."""
        if ids.shape[1] < self._columns:
            before, after = self._states
            if torch.equal(after, torch.cuda.get_rng_state(ids.device)):
                torch.cuda.set_rng_state(before, ids.device)


class _FinishingCriteria(StoppingCriteriaList):
    """Keeps the padding that `generate` feeds to finished rows out of an evicting cache."""

    def __init__(self, criteria: Any, store: EvictingStore) -> None:
        super().__init__(criteria)
        self._store = store
        self._stops: Download | None = None

    def __call__(self, input_ids: torch.Tensor, scores: Any, **keywords: Any) -> torch.Tensor:
        # A step late, the token that ended a row is in the cache, and no padding is yet.
        for row, has_stopped in enumerate(self._stops.tolist() if self._stops else ()):
            if has_stopped:
                self._store.finish(row, self._store.lengths[row])
        stops: torch.Tensor = super().__call__(input_ids, scores, **keywords)
        self._stops = Download(stops) if len(stops) > 1 else None
        return stops
