"""This rank's shard of the cache layers: their formats, transforms, scorer and scan."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from sglang.srt.hf_transformers import get_tokenizer
from sglang.srt.runtime_context import get_model, get_parallel, get_serving

from accel.io.bundle import Bundle
from accel.io.checkpoint import Checkpoint
from accel.resolve import Parts
from accel.runtime import kv_specs, scanning
from accel.sglang.observed import ObservedSGLangModel
from accel.sglang.plan import Plan
from kvcache.calibration.fit import fit_hadamard
from kvcache.quantization.basis import Transform
from kvcache.quantization.codecs import exact_format


class RankLayers:
    """With more ranks than KV heads, neighbouring ranks replicate a head."""

    def __init__(self, plan: Plan, model: Any, model_config: Any) -> None:
        bundle = Bundle.open(plan.bundle) if plan.bundle else None
        parts = Parts.find(plan.methods, bundle, Checkpoint(plan.model, Path(plan.model)))
        spec = plan.model_spec
        assert spec
        layer = spec.layers[0]
        self._kv, self._observed = parts.kv, ObservedSGLangModel(model, spec)
        self._moves_tokens = parts.moves_tokens
        rank, ranks, device = get_parallel().tp_rank, get_parallel().tp_size, self._observed.device
        first = rank * layer.kv_heads // ranks
        heads = slice(first, first + max(1, layer.kv_heads // ranks))
        shard = replace(
            spec, layers=tuple(replace(x, kv_heads=heads.stop - first) for x in spec.layers)
        )
        self.device, self.query_heads = device, layer.query_heads // ranks

        if parts.kv.settings.is_exact:
            self.specs = kv_specs.exact_specs(shard, exact_format(model_config.dtype))
        else:
            transforms = [t.of_heads(heads) for t in parts.kv.transforms] or self._probe()
            placed = [transform.to(device) for transform in transforms]
            self.specs = kv_specs.packed_specs(shard, parts.kv.settings, placed, parts.moves_tokens)
        self.policy = parts.eviction.policy.of_heads(heads).to(device) if parts.eviction else None
        self.scan = None
        if parts.scan:
            bases = [basis.to(device, heads) for basis in parts.scan.bases]
            self.scan = scanning.build(parts.scan.settings, spec, self._observed, bases, False)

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
        ids = self._kv.probe or self._observed.probe_ids(_tokenizer())
        transforms = fit_hadamard(self._observed, ids)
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


def _tokenizer() -> Any:
    if get_serving().skip_tokenizer_init:
        return None
    return get_tokenizer(
        get_serving().tokenizer_path,
        trust_remote_code=get_model().trust_remote_code,
        tokenizer_revision=get_model().revision,
    )
