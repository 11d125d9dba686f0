"""This rank's shard of the cache layers: their formats, transforms, scorer and scan."""

from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from sglang.srt.hf_transformers import get_tokenizer
from sglang.srt.runtime_context import get_model, get_parallel, get_serving

from accel.io.bundle import Bundle
from accel.io.checkpoint import Checkpoint
from accel.probe.model_spec import AttentionSpec
from accel.resolve import Parts
from accel.runtime import kv_specs, scanning
from accel.sglang import modules
from accel.sglang.observed import ObservedSGLangModel
from accel.sglang.plan import Plan
from kvcache.calibration.fit import fit_hadamard
from kvcache.quantization.basis import Transform
from kvcache.quantization.codecs import exact_format


class RankLayers:
    """With more ranks than KV heads, neighbouring ranks replicate a head.

    Attributes:
        uses: how each `RadixAttention` uses the layers.
        groups: each layer's query heads for each KV head.
        query_heads: those of the full-attention layers.
        adapters: Attuner's, if the server joins documents with them.
    """

    def __init__(self, plan: Plan, model: Any, model_config: Any) -> None:
        bundle = Bundle.open(plan.bundle) if plan.bundle else None
        parts = Parts.find(plan.methods, bundle, Checkpoint(plan.model, Path(plan.model)))
        self.attentions, shard = modules.read(model, model_config, plan.model_spec)
        self.uses = {attention.radix: attention.use for attention in self.attentions}
        self._kv, self._moves_tokens = parts.kv, parts.moves_tokens
        whole = plan.model_spec.layers if plan.model_spec else ()
        copies = [get_parallel().tp_size // x.kv_heads for x in whole] or [1] * len(shard.layers)
        text_config = model_config.hf_text_config
        self._observe = partial(
            ObservedSGLangModel, model, text_config, shard, self.attentions, copies, plan.probed
        )
        self.device = device = next(model.parameters()).device
        # Eviction and the scan need full-attention layers of one shape.
        full = next((n for n, layer in enumerate(shard.layers) if not layer.window), 0)
        self.query_heads = shard.layers[full].query_heads
        self.groups = [layer.query_heads // layer.kv_heads for layer in shard.layers]
        spec = plan.model_spec or shard
        heads = [_heads_of(*pair) for pair in zip(spec.layers, shard.layers, strict=True)]

        if parts.kv.settings.is_exact:
            self.specs = kv_specs.exact_specs(shard, exact_format(model_config.dtype))
        else:
            stored = [t.of_heads(own) for t, own in zip(parts.kv.transforms, heads, strict=False)]
            placed = [transform.to(device) for transform in stored or self._probe()]
            self.specs = kv_specs.packed_specs(shard, parts.kv.settings, placed, parts.moves_tokens)
        self.policy, self.adapters = None, parts.documents
        if parts.eviction:
            self.policy = parts.eviction.policy.of_heads(heads[full]).to(device)
        self.scan = None
        if parts.scan:
            bases = [basis.to(device, heads[full]) for basis in parts.scan.bases]
            self.scan = scanning.build(parts.scan.settings, spec, self.observed, bases, False)

    @cached_property
    def observed(self) -> ObservedSGLangModel:
        """Made only if needed, since it takes a second or more."""
        return self._observe()

    @property
    def is_probed(self) -> bool:
        return not self._kv.settings.is_exact and not self._kv.transforms

    def renew_means(self) -> None:
        """Update in place, since kernels and graphs hold the addresses. The pool must be empty."""
        for spec, probed in zip(self.specs, self._probe(), strict=True):
            current = spec.transform
            for old, new in ((current.keys, probed.keys), (current.values, probed.values)):
                if old.mean is not None and new.mean is not None:
                    old.mean.copy_(new.mean)
            if current.drift:
                current.drift.table.copy_(
                    probed.drift.table if probed.drift else 0 * current.drift.table
                )

    def _probe(self) -> list[Transform]:
        ids = self._kv.probe or self.observed.probe_ids(_tokenizer())
        transforms = fit_hadamard(self.observed, ids)
        # Every rank must give the same layers more bits, or their pools would differ in size.
        worst = torch.tensor([(t.sensitivity, (t.drift or t).sensitivity) for t in transforms])
        if get_parallel().tp_size > 1:
            group = get_parallel().tp_group.cpu_group
            torch.distributed.all_reduce(worst, torch.distributed.ReduceOp.MAX, group)
        agreed = []
        for t, (plain, drifting) in zip(transforms, worst.tolist(), strict=True):
            # A rank without a drift goes by the others', whose keys vary more without theirs.
            drift = t.drift and replace(t.drift, sensitivity=drifting)
            agreed.append(
                replace(
                    t, sensitivity=plain if drift or self._moves_tokens else drifting, drift=drift
                )
            )
        return agreed


def _heads_of(whole: AttentionSpec, shard: AttentionSpec) -> slice:
    first = get_parallel().tp_rank * whole.kv_heads // get_parallel().tp_size
    return slice(first, first + shard.kv_heads)


def _tokenizer() -> Any:
    if get_serving().skip_tokenizer_init:
        return None
    return get_tokenizer(
        get_serving().tokenizer_path,
        trust_remote_code=get_model().trust_remote_code,
        tokenizer_revision=get_model().revision,
    )
