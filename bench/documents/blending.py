"""The baseline that recomputes some tokens, after CacheBlend (Yao et al., arXiv 2405.16444)."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from accel.config.schema import Location
from accel.hf.cache import PagedCache
from accel.hf.documents.composing import DocumentCache
from accel.hf.own_layers import layers_of
from drafters.self_drafting.lora import LoraLayers
from kvcache.documents.rows import Tensors, placed
from quant.kernels import linears

# Queries attend in blocks, each to the keys up to its last, which halves the work.
_BLOCK = 256


class BlendingCache(DocumentCache):
    """The first layer runs on all tokens. The rest run on those whose values then differ most."""

    def __init__(self, model: Any, folder: Location, share: float) -> None:
        super().__init__(model, folder)
        self._share, self._layers = share, LoraLayers(layers_of(model, "recomputing"), False)

    def _append(self, cache: PagedCache, ids: Sequence[int], rows: Sequence[Tensors]) -> None:
        runtime, layers, first = self._runtime, self._layers, cache.get_seq_length()
        tokens = torch.cat((cache.token_ids[0], torch.tensor(ids))).to(runtime.device)
        chosen = torch.arange(len(tokens), device=runtime.device)
        x, angles = runtime.model.get_input_embeddings()(tokens), layers.layers.angles(chosen)
        cache.store.begin([len(ids)], "prefill")
        for index, d in enumerate(layers.layers.decoders):
            stored = placed(rows, index, runtime.anatomy.ropes[index], first, runtime.like)
            if index == 1:
                fresh = linears(x[first:], [d.value], d.attention_norm)[0]
                errors = (fresh - stored[1].flatten(1)).norm(dim=1)
                worst = errors.topk(round(self._share * len(ids))).indices.sort().values
                x = x[chosen := torch.cat((chosen[:first], first + worst))]
            attention = partial(self._attend, cache, index, stored, chosen)
            x = layers.run(index, x, tuple(part[chosen] for part in angles[index]), attention)
        cache.commit_written(ids)

    def _attend(
        self,
        cache: PagedCache,
        index: int,
        stored: Sequence[torch.Tensor],
        chosen: torch.Tensor,
        queries: torch.Tensor,
        *fresh: torch.Tensor,
    ) -> torch.Tensor:
        """`chosen` `[n]` has the positions of the queries, and of the `fresh` keys and values."""
        first, outs = cache.get_seq_length(), []
        keys, values = (
            torch.cat((new[:first], old)).index_copy_(0, chosen, new)
            for old, new in zip(stored, fresh, strict=True)
        )
        cache.store.write(index, keys[first:], values[first:])
        for own, at in zip(queries.split(_BLOCK), chosen.split(_BLOCK), strict=True):
            mask = torch.arange(end := int(at[-1]) + 1, device=at.device) <= at[:, None]
            outs.append(self._layers.attend(index, own, keys[:end], values[:end], mask=mask))
        return torch.cat(outs)
