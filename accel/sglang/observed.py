"""Runs the calibration probe on SGLang's model, without a KV pool or a second copy of it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.runtime_context import get_parallel

from accel.data import prompts
from accel.probe.model_spec import ModelSpec
from accel.runtime.observed import HostModel
from accel.sglang import reference
from accel.sglang.alone import run_alone
from accel.sglang.modules import Attention
from accel.sglang.rows import output_of, rows_of
from kvcache.calibration.observed import AttentionInputs, Observer
from kvcache.calibration.rope import Rope
from kvcache.layer import LayerSpec
from kvcache.quantization.codecs import Format


class ObservedSGLangModel(HostModel):
    """Observes only this rank's heads.

    Args:
        config: that of the text model.
        copies: for each layer, the number of ranks that hold each of its KV heads.
        probed: as in `Plan`. transformers' probe measures RoPE of any kind.
    """

    def __init__(
        self,
        model: Any,
        config: Any,
        spec: ModelSpec,
        attentions: Sequence[Attention],
        copies: Sequence[int],
        probed: tuple[str, str | None, str] | None,
    ) -> None:
        self._config, self._spec, self._attentions = config, spec, attentions
        self._copies = copies
        firsts = [attention for attention in attentions if attention.use.is_first]
        if probed and (anatomy := reference.anatomy(*probed)):
            scales = [use.scale for use in anatomy.uses if use.is_first]
            layers = list(zip(scales, anatomy.ropes, strict=True))
        else:
            layers = [
                (first.radix.scaling, _rope_of(first, layer.head_dim))
                for first, layer in zip(firsts, spec.layers, strict=True)
            ]
        super().__init__(model, spec, next(model.parameters()).device, layers)

    def probe_ids(self, tokenizer: Any) -> list[int]:
        """Not all of SGLang's models keep their config."""
        return prompts.probe_ids(tokenizer, self._config.vocab_size, self.context)

    def _run(self, ids: torch.Tensor, positions: torch.Tensor, observer: Observer) -> None:
        def with_all_queries(layer: int, inputs: AttentionInputs) -> None:
            """A head's mean is weighted by the attention of all its queries, on whichever rank."""
            if (copies := self._copies[layer]) > 1:
                gathered = get_parallel().tp_group.all_gather(inputs.queries, 1)
                groups = gathered.split(copies * inputs.queries.shape[1], 1)
                inputs = inputs._replace(queries=groups[get_parallel().tp_rank // copies])
            observer(layer, inputs)

        backend: Any = ObservingBackend(self._spec, self._attentions, with_all_queries)
        if self._spec.state_bytes:
            # Only such models need SGLang's modules for recurrent layers.
            from accel.sglang.recurrent.probe import ProbeBackend

            backend = ProbeBackend(backend, self._config)
        run_alone(self.model, backend, ids, positions)


class ObservingBackend(AttentionBackend):
    """Plain attention on one sequence."""

    def __init__(
        self, spec: ModelSpec, attentions: Sequence[Attention], observer: Observer
    ) -> None:
        self._specs = [layer.stored_as(Format()) for layer in spec.layers]
        self._uses = {attention.radix: attention.use for attention in attentions}
        self._observer = observer
        self._seen: dict[int, AttentionInputs] = {}

    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        **options: Any,
    ) -> torch.Tensor:
        """As `rows_of` takes them."""
        use = self._uses[layer]
        spec = self._specs[use.layer]
        queries, new, sink_logits = rows_of(q, k, v, layer, spec, use, save_kv_cache, options)
        if new:
            # Some models write their output over these.
            keys, values = (x.clone() for x in new)
            seen = AttentionInputs(queries.clone(), keys, values, q.new_empty(len(q), 0))
        else:
            seen = self._seen.pop(use.layer)
            groups = [x.unflatten(1, (spec.heads, -1)) for x in (seen.queries, queries)]
            seen = seen._replace(queries=torch.cat(groups, 2).flatten(1, 2))
        if use.is_last:
            self._observer(use.layer, seen)
        else:
            self._seen[use.layer] = seen
        out = _attend(spec, queries, seen.keys, seen.values, layer.scaling, sink_logits)
        return output_of(out, layer)


def _attend(
    spec: LayerSpec,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scale: float,
    sink_logits: torch.Tensor | None,
) -> torch.Tensor:
    """Takes and returns `[tokens, their heads, dim]`. `sink_logits` is `[query_heads]`."""
    positions = torch.arange(len(keys), device=keys.device)
    is_seen = (positions <= positions[:, None]) & (
        positions >= spec.oldest_seen(positions)[:, None]
    )
    grouped = queries.float().unflatten(1, (spec.heads, -1))
    logits = torch.einsum("ihgd,jhd->hgij", grouped, keys.float()) * scale
    if spec.softcap:
        logits = spec.softcap * (logits / spec.softcap).tanh()
    logits.masked_fill_(~is_seen, -torch.inf)
    log_sums = logits.logsumexp(3, keepdim=True)
    if sink_logits is not None:
        log_sums = log_sums.logaddexp(sink_logits.float().view(spec.heads, -1, 1, 1))
    out = torch.einsum("hgij,jhd->ihgd", (logits - log_sums).exp(), values.float())
    return out.flatten(1, 2).to(queries)


def _rope_of(attention: Attention, dim: int) -> Rope | None:
    """From its angles at position 1, whatever its scaling."""
    rotary = getattr(attention.module, "rotary_emb", None)
    if (table := getattr(rotary, "cos_sin_cache", None)) is None or rotary is None:
        return None
    cos, sin = table[1].float().cpu().chunk(2)
    turning, still = torch.arange(dim).split((2 * len(cos), dim - 2 * len(cos)))
    pairs = turning.view(2, -1) if rotary.is_neox_style else turning.view(-1, 2).T
    order = torch.cat((pairs, still.view(2, len(still) // 2)), 1).flatten()
    return Rope(F.pad(torch.atan2(sin, cos), (0, len(still) // 2)), order)
