"""Recurrent layers for the calibration probe, which runs before SGLang has a pool of states."""

from typing import Any

import torch
from sglang.srt.layers.attention.hybrid_linear_attn_backend import HybridLinearAttnBackend

from accel.sglang.recurrent.backend import MixerBackend
from accel.sglang.recurrent.mixers import Mixer, State


class ProbeBackend(HybridLinearAttnBackend):
    """`attention` takes the attention layers. `config` is SGLang's config of the text model."""

    def __init__(self, attention: Any, config: Any) -> None:
        self.full_attn_backend, self.full_attn_layers = attention, config.full_attention_layer_ids
        self.linear_attn_backend = _FreshMixers(config.mamba2_cache_params.shape)

    def forward_extend(
        self,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool,
        q: Any,
        k: Any,
        v: Any,
        *inputs: torch.Tensor,
        **options: Any,
    ) -> Any:
        if q is None:
            return self.linear_attn_backend.forward_extend(layer, *inputs)
        return self.full_attn_backend.forward(q, k, v, layer, forward_batch, **options)


class _FreshMixers(MixerBackend):
    """One sequence from its start, on a state that is then dropped."""

    def __init__(self, shape: Any) -> None:
        self._shapes = (shape.conv[0], shape.temporal)

    def mix(self, layer_id: int, mixer: Mixer, inputs: torch.Tensor) -> torch.Tensor:
        zeros = (inputs.new_zeros(shape, dtype=torch.float32) for shape in self._shapes)
        return mixer(inputs, State(*zeros))
