"""Collects the aux hidden states that a block drafter reads: the outputs of some layers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from accel.hf.batch import current_batch
from accel.hf.cache import PagedCache
from accel.hf.runtime import runtime_of
from drafters.base import FINAL


class AuxHiddenStates:
    """Id i is the output of layer i, transformers' `hidden_states[i + 1]`. It may be `FINAL`."""

    def __init__(self, layer_ids: Sequence[int], cache: PagedCache) -> None:
        self._layer_ids, self._cache = tuple(layer_ids), cache

    @contextmanager
    def on(self, model: Any) -> Iterator["AuxHiddenStates"]:
        # The hooks stay, since a model that changes loses its CUDA graphs.
        for index in set(self._layer_ids) - {FINAL}:
            layer = runtime_of(model).blocks()[index]
            if all(getattr(x, "func", None) is not _keep for x in layer._forward_hooks.values()):
                layer.register_forward_hook(partial(_keep, index))
        self._cache.aux_layers, self._cache.aux_hidden = self._layer_ids, []
        try:
            yield self
        finally:
            self._cache.aux_layers = ()

    def take(self) -> Sequence[torch.Tensor]:
        """Each row's `[tokens, aux_layers, hidden]` since the last call, without padding."""
        passes, self._cache.aux_hidden = self._cache.aux_hidden, []
        return passes[0] if len(passes) == 1 else [*map(torch.cat, zip(*passes, strict=True))]


def _keep(index: int, layer: Any, given: Any, out: Any) -> None:
    if index in (batch := current_batch()).cache.aux_layers:
        batch.layer_outputs[index] = out[0] if isinstance(out, tuple) else out
