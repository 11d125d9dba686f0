"""The few things that are read from a transformers config, because no probe shows them."""

from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from accel.errors import AccelError

_CONTEXT_FIELDS = ("max_position_embeddings", "max_target_positions", "max_seq_len")
# For a model that states no limit.
DEFAULT_CONTEXT = 1 << 17


def text_config(config: Any) -> Any:
    """The language model's config, also inside a vision wrapper's."""
    return getattr(config, "text_config", None) or config


def auto_class(config: Any) -> Any:
    """The class that loads the model for generating text."""
    for auto in (AutoModelForCausalLM, AutoModelForImageTextToText):
        if type(config) in auto._model_mapping and not config.is_encoder_decoder:
            return auto
    raise AccelError(f"the {config.model_type!r} architecture is not a decoder-only language model")


def bos_of(config: Any) -> int | None:
    text = text_config(config)
    token = getattr(text, "bos_token_id", None)
    return token if isinstance(token, int) and 0 <= token < text.vocab_size else None


def ropes_of(config: Any) -> list[dict[str, Any]]:
    parameters = getattr(text_config(config), "rope_parameters", None) or {}
    return [rope for rope in parameters.values() if isinstance(rope, dict)] or [parameters]


def linear_scaling(config: Any) -> float:
    """The linear RoPE factor, if all layers share one.

    Gemma 3 scales only some layers, and its max_position_embeddings includes the factor.
    """
    ropes = ropes_of(config)
    is_linear = all(rope.get("rope_type") == "linear" for rope in ropes)
    return max(1, min(rope.get("factor") or 1 for rope in ropes)) if is_linear else 1


def context_of(config: Any) -> int:
    """Linear, YaRN and dynamic scaling reach past max_position_embeddings."""
    stated = _stated_context(config)
    context = stated * linear_scaling(config)
    for rope in ropes_of(config):
        if rope.get("rope_type") in ("yarn", "dynamic"):
            original = rope.get("original_max_position_embeddings") or stated
            context = max(context, int(original * (rope.get("factor") or 1)))
    return int(context)


def fixed_rope_length(config: Any) -> int | None:
    """The length past which RoPE's frequencies change, with dynamic scaling or LongRoPE."""
    for rope in ropes_of(config):
        if rope.get("rope_type") == "dynamic":
            return _stated_context(config)
        if rope.get("rope_type") == "longrope":
            return int(rope.get("original_max_position_embeddings") or _stated_context(config))
    return None


def is_longrope(config: Any) -> bool:
    return any(rope.get("rope_type") == "longrope" for rope in ropes_of(config))


def _stated_context(config: Any) -> int:
    stated = (getattr(text_config(config), name, None) for name in _CONTEXT_FIELDS)
    return next((n for n in stated if n and n > 0), DEFAULT_CONTEXT)
