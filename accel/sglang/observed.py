"""Runs the calibration probe on SGLang's model, without a KV pool or a second copy of it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.runtime_context import get_forward

from accel.probe.model_spec import ModelSpec
from accel.runtime.observed import HostModel
from kvcache.calibration.observed import AttentionInputs, AttentionLayer, Observer
from kvcache.calibration.rope import Rope


def body_of(model: Any) -> Any:
    """The model without its LM head."""
    return model.transformer if hasattr(model, "transformer") else model.model


def attentions_of(model: Any) -> list[Any]:
    return [m for m in model.modules() if hasattr(getattr(m, "attn", None), "layer_id")]


class ObservedSGLangModel(HostModel):
    """Observes only this rank's heads."""

    def __init__(self, model: Any, spec: ModelSpec) -> None:
        layers = [(module.attn.scaling, _rope_of(module)) for module in attentions_of(model)]
        super().__init__(model, spec, next(model.parameters()).device, layers)

    def _run(self, ids: torch.Tensor, positions: torch.Tensor, observer: Observer) -> None:
        lengths = ids.new_tensor([len(ids)])
        batch = ForwardBatch(
            forward_mode=ForwardMode.EXTEND,
            batch_size=1,
            input_ids=ids,
            positions=positions,
            req_pool_indices=torch.zeros_like(lengths),
            seq_lens=lengths,
            seq_lens_sum=len(ids),
            out_cache_loc=torch.zeros_like(ids),
        )
        backend = _ObservingBackend(self.layers, observer)
        with (
            get_forward().scoped(forward_batch=batch),
            forward_context(ForwardContext(backend), forward_batch=batch),
        ):
            body_of(self.model)(ids, positions, batch)


class _ObservingBackend(AttentionBackend):
    """Plain attention on one sequence."""

    def __init__(self, layers: Sequence[AttentionLayer], observer: Observer) -> None:
        self._layers, self._observer = layers, observer

    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        layer: Any,
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        """`q` is `[tokens, query_heads * dim]`; `k` and `v` are `[tokens, heads, dim]`."""
        q, k, v = (x.reshape(len(x), -1, layer.head_dim) for x in (q, k, v))
        self._observer(layer.layer_id, AttentionInputs(q, k, v, q.new_empty(len(q), 0)))
        mask = q.new_ones(len(q), len(q), dtype=torch.bool).tril()
        mask = mask.triu(1 - (self._layers[layer.layer_id].window or len(q)))
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, mask, scale=layer.scaling, enable_gqa=True)
        return out.transpose(0, 1).flatten(1)


def _rope_of(attention: Any) -> Rope | None:
    """From its angles at position 1, whatever its scaling."""
    if (rotary := getattr(attention, "rotary_emb", None)) is None:
        return None
    cos, sin = rotary.cos_sin_cache[1].float().chunk(2)
    return Rope.in_halves(torch.atan2(sin, cos))
