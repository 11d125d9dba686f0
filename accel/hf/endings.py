"""Keeps the padding that `generate` feeds to finished rows out of an evicting cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import StoppingCriteriaList

from accel.hf.cache import PagedCache
from kvcache.eviction.store import EvictingStore


@contextmanager
def sparing_finished_rows(cache: Any, criteria: Any) -> Iterator[Any]:
    """Yields stopping criteria that also tell the cache where each row ends."""
    store = cache.evicting if isinstance(cache, PagedCache) else None
    # Without an end token, transformers lets a stopped row write on.
    if store is None or not any(hasattr(criterion, "eos_token_id") for criterion in criteria):
        yield criteria
        return
    try:
        yield _FinishingCriteria(criteria, store)
    finally:
        store.resume()


class _FinishingCriteria(StoppingCriteriaList):
    def __init__(self, criteria: Any, store: EvictingStore) -> None:
        super().__init__(criteria)
        self._store = store

    def __call__(self, input_ids: torch.Tensor, scores: Any, **keywords: Any) -> torch.Tensor:
        stops: torch.Tensor = super().__call__(input_ids, scores, **keywords)
        for row in stops.nonzero()[:, 0].tolist() if len(stops) > 1 else ():
            # The token that ends the row is not in the cache yet.
            self._store.finish(row, self._store.lengths[row] + 1)
        return stops
