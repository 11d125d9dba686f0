"""Collects the aux hidden states that a block drafter reads: the outputs of some layers."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from accel.hf.batch import current_batch
from accel.hf.cache import PagedCache
from accel.hf.runtime import runtime_of


class AuxHiddenStates:
    """Id i is the output of layer i, which transformers calls `hidden_states[i + 1]`."""

    def __init__(self, layer_ids: Sequence[int], cache: PagedCache) -> None:
        self._layer_ids, self._cache = layer_ids, cache
        self._outputs: dict[int, torch.Tensor] = {}
        self._passes: list[tuple[torch.Tensor, ...]] = []

    @contextmanager
    def on(self, model: Any) -> Iterator["AuxHiddenStates"]:
        layers = runtime_of(model).blocks() if self._layer_ids else ()
        with ExitStack() as hooks:
            self._cache.keeps_hidden_states = bool(self._layer_ids)
            hooks.callback(setattr, self._cache, "keeps_hidden_states", False)
            for index in set(self._layer_ids):
                hook = partial(self._keep, index)
                hooks.enter_context(layers[index].register_forward_hook(hook))
            yield self

    def take(self) -> Sequence[torch.Tensor]:
        """Each row's `[tokens, aux_layers, hidden]` since the last call, without padding."""
        passes, self._passes = self._passes, []
        return passes[0] if len(passes) == 1 else [*map(torch.cat, zip(*passes, strict=True))]

    def _keep(self, index: int, layer: Any, given: Any, out: Any) -> None:
        batch = current_batch()
        # Another thread may be decoding with the same model.
        if batch.cache is not self._cache:
            return
        self._outputs[index] = out[0] if isinstance(out, tuple) else out
        if index == max(self._layer_ids):
            device, dtype = batch.runtime.device, batch.runtime.dtype
            joined = torch.stack([self._outputs[i].to(device, dtype) for i in self._layer_ids], 2)
            self._passes.append(batch.tokens(joined).split(self._cache.store.counts))
