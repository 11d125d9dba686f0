"""A drafter's config.json: z-lab's DFlash format, DSpark's, and that of speculators."""

from collections.abc import Mapping
from typing import Any

from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from accel.errors import AccelError, explained
from drafters.dflash.shape import (
    CONTEXTS,
    HIDDEN_CONTEXT,
    MARKOV_HEADS,
    LayerMask,
    MethodSettings,
    Shape,
)
from drafters.methods import METHODS
from drafters.methods.dedit import PROPOSAL_MIXES

PLAIN = "DFlashDraftModel"
# Names of our own, since other loaders would run a known architecture without its head.
WITH_HEAD, WITH_METHOD = "AccelMarkovDraftModel", "AccelMethodDraftModel"
SELF_DRAFTER = "AccelSelfDraftModel"
_SHIFTED = ("DSparkDraftModel", "Qwen3DSparkModel")
_UNSUPPORTED = ("conv_kernel_size", "selector_rank", "use_hc", "kv_lora_rank")
_SECTIONS = ("transformer_layer_config", "dspark_config", "dflash_config")
_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
FULL, SLIDING = "full_attention", "sliding_attention"
ROPE_THETA = 1e5
MAX_PASSES = 32


def is_language_model(config: Mapping[str, Any]) -> bool:
    """Whether a config is a whole model's. Some drafters go by their backbone's architecture."""
    names = config.get("architectures") or [PLAIN]
    name = str(names[0] if isinstance(names, list) else names)
    marks = (*_SECTIONS, "speculators_model_type", "num_target_layers", "target_layer_ids")
    is_marked = is_assistant(config) or any(mark in config for mark in marks)
    return name.endswith(_MODELS) and not is_marked


def is_assistant(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant")


def is_self_drafter(config: Mapping[str, Any]) -> bool:
    return config.get("architectures") == [SELF_DRAFTER]


def flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """Merges the config's sections into one level. Nested fields win, as in SGLang."""
    fields = dict(config)
    for name in _SECTIONS:
        if not isinstance(section := config.get(name) or {}, dict):
            raise AccelError(f"{name} must be an object, not {section!r}")
        fields |= {key: value for key, value in section.items() if key != "architectures"}
    return {key: value for key, value in fields.items() if value is not None}


def read_shape(fields: Mapping[str, Any]) -> Shape:
    """Parses `flattened` fields. Only the tensors show whether it has its own embedding or head."""
    names = fields.get("architectures") or [PLAIN]
    name = names[0] if isinstance(names, list) else names
    if name not in (PLAIN, WITH_HEAD, WITH_METHOD, *_SHIFTED):
        raise AccelError(f"architectures is {name!r}, and accel runs {PLAIN} and its Markov forms")
    if unsupported := [key for key in _UNSUPPORTED if fields.get(key)]:
        raise AccelError(f"accel does not run drafters with {unsupported[0]}")
    if (projector := fields.get("projector_type") or None) not in (None, "dspark"):
        raise AccelError(f"accel does not run drafters with the projector_type {projector!r}")
    if fields.get("hidden_act", "silu") != "silu":
        raise AccelError(f"hidden_act is {fields['hidden_act']!r}, and accel's drafters use 'silu'")

    hidden, heads = _whole(fields, "hidden_size"), _whole(fields, "num_attention_heads")
    dim = _whole(fields, "head_dim", hidden // heads)
    kv_heads = _whole(fields, "num_key_value_heads", heads)
    if heads % kv_heads or dim % 2:
        raise AccelError(f"{heads} heads of size {dim} do not go with {kv_heads} KV heads")
    rank = _whole(fields, "markov_rank", 0, least=0)
    markov = fields.get("markov_head_type", "vanilla") if rank else None
    if markov not in (None, *MARKOV_HEADS):
        raise AccelError(f"markov_head_type is {markov!r}; accel runs {', '.join(MARKOV_HEADS)}")
    is_dspark = name in _SHIFTED or projector == "dspark"
    is_shifted = bool(fields.get("sample_from_anchor", fields.get("shift_label", is_dspark)))
    frequencies, rope_scale = _rope(fields, dim)
    context = _one_of(fields, "draft_context", CONTEXTS)
    if (method := _method(fields)) and (markov or is_shifted):
        raise AccelError(f"{method.name} needs the fill-in layout, and no Markov head")
    return Shape(
        hidden=hidden,
        vocabulary=_whole(fields, "vocab_size"),
        layer_ids=_layer_ids(fields),
        block=_whole(fields, "block_size", least=1 if is_shifted else 2),
        is_shifted=is_shifted,
        mask_token=_whole(fields, "mask_token_id", least=0),
        layer_masks=_layer_masks(fields),
        heads=heads,
        kv_heads=kv_heads,
        dim=dim,
        inner=_whole(fields, "intermediate_size"),
        frequencies=frequencies,
        rope_scale=rope_scale,
        eps=_number(fields, "rms_norm_eps", 1e-6),
        has_bias=bool(fields.get("attention_bias")),
        embedding_scale=_number(fields, "input_embedding_scale", 1.0),
        markov=markov,
        markov_rank=rank,
        method=method,
        context=context,
        kv_width=0 if context == HIDDEN_CONTEXT else _whole(fields, "target_kv_width"),
    )


def to_config(shape: Shape, target_layers: int, context: int) -> dict[str, Any]:
    """The config.json of a drafter trained by accel. Some fields repeat, as loaders differ."""
    section = {"block_size": shape.block, "mask_token_id": shape.mask_token}
    window = max(layer_mask.window or 0 for layer_mask in shape.layer_masks) or None
    head = {"markov_head_type": shape.markov, "markov_rank": shape.markov_rank}
    additions: dict[str, Any] = {}
    if shape.method:
        settings = {f"method_{key}": value for key, value in shape.method._asdict().items()}
        additions |= settings | {"is_causal": shape.layer_masks[0].is_causal}
    if shape.context != HIDDEN_CONTEXT:
        additions |= {"draft_context": shape.context, "target_kv_width": shape.kv_width}
    return {
        "architectures": [WITH_METHOD if additions else WITH_HEAD if shape.markov else PLAIN],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "hidden_size": shape.hidden,
        "vocab_size": shape.vocabulary,
        "num_hidden_layers": len(shape.layer_masks),
        "num_target_layers": target_layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.dim,
        "intermediate_size": shape.inner,
        "hidden_act": "silu",
        "rms_norm_eps": shape.eps,
        "attention_bias": shape.has_bias,
        "tie_word_embeddings": False,
        "max_position_embeddings": context,
        "rope_theta": ROPE_THETA,
        "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_THETA},
        "layer_types": [SLIDING if layer_mask.window else FULL for layer_mask in shape.layer_masks],
        "sliding_window": window,
        "use_sliding_window": bool(window),
        "block_size": shape.block,
        "dflash_config": section | {"target_layer_ids": list(shape.layer_ids)},
        **({"sample_from_anchor": True} if shape.is_shifted else {}),
        **(head if shape.markov else {}),
        **additions,
    }


def plain_frequencies(dim: int) -> tuple[float, ...]:
    return _rope({"rope_theta": ROPE_THETA}, dim)[0]


def _whole(fields: Mapping[str, Any], name: str, default: int | None = None, least: int = 1) -> int:
    value = fields.get(name, default)
    if type(value) is not int or value < least:
        found = "missing" if value is None else repr(value)
        raise AccelError(f"{name} is {found}, and must be a whole number of at least {least}")
    return value


def _number(fields: Mapping[str, Any], name: str, default: float) -> float:
    if type(value := fields.get(name, default)) not in (int, float):
        raise AccelError(f"{name} is {value!r}, and must be a number")
    return float(value)


def _one_of(fields: Mapping[str, Any], name: str, known: tuple[str, ...]) -> str:
    if (value := fields.get(name, known[0])) not in known:
        raise AccelError(f"{name} is {value!r}; accel runs {', '.join(known)}")
    return str(value)


def _method(fields: Mapping[str, Any]) -> MethodSettings | None:
    if "method_name" not in fields:
        return None
    if (passes := _whole(fields, "method_passes")) > MAX_PASSES:
        raise AccelError(f"method_passes is {passes}, and must be at most {MAX_PASSES}")
    name, rank = _one_of(fields, "method_name", tuple(METHODS)), _whole(fields, "method_rank")
    proposal_mix = _one_of(fields, "method_proposal_mix", PROPOSAL_MIXES)
    return MethodSettings(name, rank, passes, proposal_mix)


def _layer_ids(fields: Mapping[str, Any]) -> tuple[int, ...]:
    """The speculators format numbers a layer's input, and the others its output."""
    name = "aux_hidden_state_layer_ids"
    name, shift = (name, 1) if name in fields else ("target_layer_ids", 0)
    if (ids := fields.get(name)) is None:
        layers, depth = _whole(fields, "num_hidden_layers"), _whole(fields, "num_target_layers")
        spread = (round(1 + index * (depth - 4) / (layers - 1)) for index in range(layers))
        return (depth // 2,) if layers == 1 else tuple(spread)
    if not isinstance(ids, list) or not ids or any(type(i) is not int or i < shift for i in ids):
        raise AccelError(f"{name} is {ids!r}, and must list layers from {shift} on")
    return tuple(index - shift for index in ids)


def _layer_masks(fields: Mapping[str, Any]) -> tuple[LayerMask, ...]:
    layers = _whole(fields, "num_hidden_layers")
    kinds = fields.get("layer_types", [FULL] * layers)
    is_valid = isinstance(kinds, list) and all(kind in (FULL, SLIDING) for kind in kinds)
    if not is_valid or len(kinds) != layers:
        raise AccelError(f"layer_types is {kinds!r}; give {FULL} or {SLIDING} for {layers} layers")
    sliding = fields.get("is_causal", not fields.get("sliding_window_non_causal"))
    return tuple(
        LayerMask(_whole(fields, "sliding_window", least=2), bool(sliding))
        if kind == SLIDING
        else LayerMask(None, bool(fields.get("is_causal")))
        for kind in kinds
    )


def _rope(fields: Mapping[str, Any], dim: int) -> tuple[tuple[float, ...], float]:
    names = ("rope_theta", "rope_scaling", "rope_parameters", "max_position_embeddings")
    # Transformers' validation errors have no common base.
    with explained("cannot use its RoPE settings", Exception):
        config = Qwen3Config(head_dim=dim, **{key: fields[key] for key in names if key in fields})
        rope = Qwen3RotaryEmbedding(config)
    if rope.rope_type in ("dynamic", "longrope") or 2 * len(rope.inv_freq) != dim:
        raise AccelError(f"accel does not run drafters with a partial or {rope.rope_type} RoPE")
    return tuple(rope.inv_freq.tolist()), float(rope.attention_scaling)
