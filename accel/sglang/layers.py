"""How each layer stores this rank's heads: by a bundle's transforms, or by a probe of the model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.hf_transformers import get_tokenizer
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.runtime_context import get_forward, get_model, get_parallel, get_serving

from accel.data import prompts
from accel.errors import AccelError
from accel.io.bundle import Bundle
from accel.io.model_spec import ModelSpec
from accel.options import EXACT
from accel.runtime import kv_specs, scanning
from accel.sglang.plan import Plan
from kvcache.calibration import hadamard
from kvcache.calibration.moments import LayerRecorder
from kvcache.layer import LayerSpec
from kvcache.quantization.basis import Transform
from kvcache.quantization.codecs import exact_format
from kvcache.sparse.index import Scan


def needs_probe(plan: Plan) -> bool:
    return plan.settings is not None and plan.settings.kv != EXACT and not plan.bundle


def specs(plan: Plan, model: Any, model_config: Any) -> list[LayerSpec]:
    whole = ModelSpec.of(model_config.hf_config)
    heads = own_heads(whole.kv_heads)
    model_spec = replace(whole, kv_heads=heads.stop - heads.start)
    if plan.settings is None or plan.settings.kv == EXACT:
        return kv_specs.exact_specs(model_spec, exact_format(model_config.dtype))
    if plan.bundle:
        transforms = [t.of_heads(heads) for t in Bundle.open(plan.bundle).transforms]
    else:
        transforms = _probe(model, model_config, whole)
    device = next(model.parameters()).device
    return kv_specs.packed_specs(model_spec, plan.settings, [t.to(device) for t in transforms])


def scan(plan: Plan, model: Any, model_config: Any) -> Scan | None:
    if not plan.scan:
        return None
    model_spec, device = ModelSpec.of(model_config.hf_config), next(model.parameters()).device
    stored = Bundle.open(plan.parts).scan_bases if plan.parts else ()
    bases = [basis.to(device, own_heads(model_spec.kv_heads)) for basis in stored]
    frequencies = [_frequencies(module) for module in attentions_of(model)]
    return scanning.build(plan.scan, model_spec, frequencies, bases, device, is_hosted=False)


def body_of(model: Any) -> Any:
    """All but the head."""
    return model.transformer if hasattr(model, "transformer") else model.model


def attentions_of(model: Any) -> list[Any]:
    return [own for own in model.modules() if hasattr(getattr(own, "attn", None), "layer_id")]


def renew_means(layers: Sequence[LayerSpec], model: Any, model_config: Any) -> None:
    """In place, where kernels and graphs expect them. The pool must be empty."""
    probed = _probe(model, model_config, ModelSpec.of(model_config.hf_config))
    for spec, new in zip(layers, probed, strict=True):
        for old, fresh in ((spec.transform.keys, new.keys), (spec.transform.values, new.values)):
            if old.mean is not None and fresh.mean is not None:
                old.mean.copy_(fresh.mean)


def own_heads(heads: int) -> slice:
    """With more ranks than heads, neighbouring ranks hold the same one."""
    rank, ranks = get_parallel().tp_rank, get_parallel().tp_size
    first = rank * heads // ranks
    return slice(first, first + max(1, heads // ranks))


@torch.no_grad()
def _probe(model: Any, model_config: Any, model_spec: ModelSpec) -> list[Transform]:
    """Runs the model's own layers, so that it needs neither a pool nor a second copy."""
    device = next(model.parameters()).device
    ids = prompts.probe_ids(_tokenizer(), model_config.vocab_size, model_spec.context)
    tokens, positions = torch.tensor([ids, range(len(ids))], device=device)
    lengths = torch.tensor([len(ids)], device=device)
    batch = ForwardBatch(
        forward_mode=ForwardMode.EXTEND,
        batch_size=1,
        input_ids=tokens,
        positions=positions,
        req_pool_indices=torch.zeros_like(lengths),
        seq_lens=lengths,
        seq_lens_sum=len(ids),
        out_cache_loc=torch.zeros_like(tokens),
    )
    recording = _Recording(model, model_spec)
    with (
        get_forward().scoped(forward_batch=batch),
        forward_context(ForwardContext(recording), forward_batch=batch),
    ):
        body_of(model)(tokens, positions, batch)
    transforms = [hadamard.fit(recorder.result()) for recorder in recording.recorders]

    # Every rank must widen the same layers, or their pools would differ in size.
    worst = torch.tensor([transform.sensitivity for transform in transforms])
    if get_parallel().tp_size > 1:
        group = get_parallel().tp_group.cpu_group
        torch.distributed.all_reduce(worst, torch.distributed.ReduceOp.MAX, group)
    return [replace(t, sensitivity=s) for t, s in zip(transforms, worst.tolist(), strict=True)]


def _tokenizer() -> Any:
    if get_serving().skip_tokenizer_init:
        return None
    return get_tokenizer(
        get_serving().tokenizer_path,
        trust_remote_code=get_model().trust_remote_code,
        tokenizer_revision=get_model().revision,
    )


class _Recording(AttentionBackend):
    """Plain attention on one sequence, which records what enters it."""

    def __init__(self, model: Any, model_spec: ModelSpec) -> None:
        self._windows = model_spec.windows
        self.recorders = [
            LayerRecorder(_frequencies(module), model_spec.context, module.attn.scaling)
            for module in attentions_of(model)
        ]

    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        layer: Any,
        *unused: Any,
        **more: Any,
    ) -> torch.Tensor:
        """`q` is `[tokens, query_heads * dim]`; `k` and `v` are `[tokens, heads, dim]`."""
        rows = [x.reshape(len(x), -1, layer.head_dim) for x in (q, k, v)]
        if not all(x.sum(dtype=torch.float32).isfinite() for x in rows):
            raise AccelError(f"the model's activations are not finite in layer {layer.layer_id}")
        self.recorders[layer.layer_id].add(*rows)
        seen = q.new_ones(len(q), len(q), dtype=torch.bool).tril()
        seen = seen.triu(1 - (self._windows[layer.layer_id] or len(q)))
        queries, keys, values = (x.transpose(0, 1) for x in rows)
        out = F.scaled_dot_product_attention(
            queries, keys, values, seen, scale=layer.scaling, enable_gqa=True
        )
        return out.transpose(0, 1).flatten(1)


def _frequencies(attention: Any) -> torch.Tensor | None:
    """RoPE's angles at position 1, whatever its scaling."""
    if (rotary := getattr(attention, "rotary_emb", None)) is None:
        return None
    cos, sin = rotary.cos_sin_cache[1].float().chunk(2)
    return torch.atan2(sin, cos)
