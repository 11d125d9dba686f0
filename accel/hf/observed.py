"""A loaded transformers model, as calibration and a scorer's training see it."""

from typing import Any

import torch

from accel.hf.cache import CACHE_KEYWORD, PagedCache
from accel.hf.layers import Attention
from accel.runtime import kv_specs
from accel.runtime.observed import HostModel
from kvcache.calibration.observed import Observer
from kvcache.store import KVStore


class ObservedTransformer(HostModel):
    def __init__(self, model: Any) -> None:
        self._attentions: list[Any] = [m for m in model.modules() if isinstance(m, Attention)]
        layers = [(m.scaling, _frequencies(model, m.layer_idx)) for m in self._attentions]
        super().__init__(model, model._accel.model_spec, model.device, layers)

    def output_weight(self, layer: int) -> torch.Tensor:
        attention = self._attentions[layer]
        output = attention.c_proj if hasattr(attention, "c_proj") else attention.o_proj
        dense: torch.Tensor = output.matrix.dense()
        return dense

    def _run(self, ids: torch.Tensor, positions: torch.Tensor, observer: Observer) -> None:
        store = KVStore(kv_specs.exact_specs(self.model._accel.model_spec), self.device)
        self.model.base_model(
            input_ids=ids[None],
            position_ids=positions[None],
            accel_observer=observer,
            **{CACHE_KEYWORD: PagedCache(store)},
        )


def _frequencies(model: Any, layer: int) -> torch.Tensor | None:
    """Gemma 3 has one set for its sliding layers and one for the others; GPT-2 has none."""
    if (rotary := getattr(model.base_model, "rotary_emb", None)) is None:
        return None
    if hasattr(rotary, "inv_freq"):
        return rotary.get_buffer("inv_freq")
    return rotary.get_buffer(f"{model.config.layer_types[layer]}_inv_freq")
