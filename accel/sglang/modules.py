"""Finds the attention modules and the body in any of SGLang's models, and reads their specs."""

import inspect
from dataclasses import replace
from typing import Any, NamedTuple

from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding

from accel.errors import AccelError
from accel.probe.anatomy import holds
from accel.probe.attention import padded_size
from accel.probe.model_spec import AttentionSpec, ModelSpec, window_within
from accel.sglang.rows import Use
from kvcache.quantization.codecs import MAX_HEAD_DIM


class Attention(NamedTuple):
    """`module` has the projections, and calls `radix`, which calls the attention back end."""

    module: Any
    radix: Any
    use: Use


def read(model: Any, config: Any, probed: ModelSpec | None) -> tuple[list[Attention], ModelSpec]:
    """The attention modules, in the order of their layers, and this rank's shard of the layers.

    `config` is SGLang's `ModelConfig`. `probed` is the spec of transformers' model, if it has one.
    """
    sharing: dict[int, list[tuple[Any, Any]]] = {}
    for module, radix in _pairs(model):
        sharing.setdefault(radix.layer_id, []).append((module, radix))
    if not sharing:
        raise AccelError("this model does not attend through SGLang's RadixAttention")
    if probed and len(probed.layers) != len(sharing):
        raise AccelError(
            f"SGLang's model stores K and V in {len(sharing)} layers, and transformers' "
            f"in {len(probed.layers)}"
        )
    attentions, specs = [], []
    for index, layer_id in enumerate(sorted(sharing)):
        pairs, known = sharing[layer_id], probed.layers[index] if probed else None
        if known and known.is_latent:
            # MLA has a second module, for K and V that are expanded from the latent.
            pairs = [min(pairs, key=lambda pair: (pair[1].tp_k_head_num, -pair[1].qk_head_dim))]
        spec = _spec_of(pairs[0][1], len(pairs) - 1, config.context_len)
        specs.append(_corrected(spec, probed, index, model) if probed else spec)
        for place, (module, radix) in enumerate(pairs):
            use = Use(index, place == 0, place == len(pairs) - 1)
            attentions.append(Attention(module, radix, use))
    whole = probed or ModelSpec(config.hf_text_config.model_type, config.context_len, ())
    return attentions, replace(whole, layers=tuple(specs))


def body_of(model: Any) -> tuple[Any, str]:
    """The module and its method that run all layers, but not the LM head."""
    if _is_fallback(model):
        return model, "_forward_hidden_states"
    named = list(model.named_modules())
    attentions = [name for name, module in named if isinstance(module, RadixAttention)]
    # The innermost comes last.
    for name, module in reversed(named):
        takes_ids = "input_ids" in inspect.signature(type(module).forward).parameters
        if takes_ids and all(holds(name, attention) for attention in attentions):
            return module, "forward"
    raise AccelError("this model has no module that takes token ids")


def join_tied(model: Any) -> None:
    """Makes a head that only shares the embedding's weight be that module, as most models' is."""
    tables = [module for module in model.modules() if isinstance(module, VocabParallelEmbedding)]
    for owner in list(model.modules()):
        head = getattr(owner, "lm_head", None)
        if isinstance(head, VocabParallelEmbedding) and getattr(head, "bias", None) is None:
            weight = getattr(head, "weight", head)
            owner.lm_head = next((x for x in tables if getattr(x, "weight", x) is weight), head)


def _is_fallback(model: Any) -> bool:
    """Whether SGLang runs transformers' own modules, whose `RadixAttention`s lie beside them."""
    return hasattr(model, "attention_instances")


def _pairs(model: Any) -> list[tuple[Any, Any]]:
    if _is_fallback(model):
        by_layer = {
            m.layer_idx: m
            for m in model.modules()
            if hasattr(m, "is_causal") and hasattr(m, "layer_idx")
        }
        return [(by_layer[index], radix) for index, radix in model.attention_instances.items()]
    return [
        (module, child)
        for module in model.modules()
        for child in module.children()
        if isinstance(child, RadixAttention)
    ]


def _spec_of(radix: Any, sharers: int, context: int) -> AttentionSpec:
    traits = {
        "cross-attention": radix.is_cross_attention,
        "bidirectional attention": radix.attn_type != AttentionType.DECODER,
        "positions inside its attention": radix.pos_encoding_mode != "NONE",
        "a temperature that follows the length": radix.xai_temperature_len > 0,
        "a logit cap of another kind": radix.logit_cap and radix.logit_capping_method != "tanh",
        f"heads over {MAX_HEAD_DIM} channels": radix.qk_head_dim > MAX_HEAD_DIM,
    }
    if found := [name for name, is_there in traits.items() if is_there]:
        raise AccelError(f"accel does not serve a model with {found[0]}")
    return AttentionSpec(
        query_heads=radix.tp_q_head_num,
        kv_heads=radix.tp_k_head_num,
        head_dim=padded_size(radix.qk_head_dim),
        # SGLang's window does not count the token itself.
        window=window_within(radix.sliding_window_size + 1, context),
        value_dim=padded_size(radix.v_head_dim),
        softcap=float(radix.logit_cap or 0),
        sharers=sharers,
    )


def _corrected(spec: AttentionSpec, probed: ModelSpec, index: int, model: Any) -> AttentionSpec:
    """The rank's heads are SGLang's, but what a query sees is transformers'.

    Some of SGLang's models leave out a window or a cap, or have a window one token too long.
    """
    known = probed.layers[index]
    value_dim = known.value_dim if known.is_latent else spec.value_dim
    if (spec.head_dim, value_dim, spec.sharers) != (known.head_dim, known.value_dim, known.sharers):
        raise AccelError(f"SGLang's attention is {spec}, and transformers' is {known}")
    if known.has_sinks and _is_fallback(model):
        raise AccelError("SGLang's transformers fallback leaves out this model's learned sinks")
    # The probe drops a window that its context cannot fill, but a server's may be longer.
    window = spec.window if (spec.window or 0) > probed.context else known.window
    return replace(known, window=window, query_heads=spec.query_heads, kv_heads=spec.kv_heads)
