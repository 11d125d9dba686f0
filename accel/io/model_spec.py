"""Which models accel runs, and the shape of their attention."""

from dataclasses import dataclass
from typing import Any

from accel.errors import AccelError
from kvcache.quantization.codecs import HEAD_DIM_STEP, MAX_HEAD_DIM

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma3", "gemma3_text", "gpt2")
# The gate functions that the linear kernel fuses, by their names in a transformers config.
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
_REFUSED_FEATURES = {
    "attn_logit_softcapping": "soft-capped attention logits",
    "use_bidirectional_attention": "bidirectional attention",
    "add_cross_attention": "cross-attention",
}


@dataclass(frozen=True)
class ModelSpec:
    """`windows` has each layer's sliding window, or None for full attention."""

    model_type: str
    query_heads: int
    kv_heads: int
    head_dim: int
    context: int
    windows: tuple[int | None, ...]

    @property
    def layers(self) -> int:
        return len(self.windows)

    @classmethod
    def of(cls, config: Any) -> "ModelSpec":
        """Reads a transformers config, and refuses one that accel would run wrongly."""
        check_model_type(config.model_type)
        _check_features(config)
        if config.model_type == "gemma3":
            return cls.of(config.text_config)
        heads = config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        if dim % HEAD_DIM_STEP or dim > MAX_HEAD_DIM:
            raise AccelError(
                f"head size {dim} is not supported; it must be a multiple of {HEAD_DIM_STEP}, "
                f"at most {MAX_HEAD_DIM}"
            )
        return cls(config.model_type, heads, kv_heads, dim, _context(config), _windows(config))

    def bfloat16_bytes(self, tokens: int) -> int:
        """What transformers' bfloat16 cache holds for one sequence."""
        rows = sum(min(tokens, window or tokens) for window in self.windows)
        return rows * self.kv_heads * self.head_dim * 4


def check_model_type(model_type: Any) -> None:
    if model_type not in MODEL_TYPES:
        raise AccelError(
            f"the {model_type!r} architecture is not supported; accel runs {', '.join(MODEL_TYPES)}"
        )


def gate_of(config: Any) -> str:
    name = getattr(config, "hidden_activation", None) or config.hidden_act
    if name not in ACTIVATIONS:
        raise AccelError(f"the {name!r} activation is not supported")
    return ACTIVATIONS[name]


def _check_features(config: Any) -> None:
    for field, feature in _REFUSED_FEATURES.items():
        if getattr(config, field, None):
            raise AccelError(f"accel does not support {feature} ({field} in the model's config)")
    if not getattr(config, "is_causal", True):
        raise AccelError("accel does not support bidirectional attention (is_causal is false)")
    if any(rope.get("partial_rotary_factor", 1) != 1 for rope in _ropes(config)):
        raise AccelError("accel does not support a partial_rotary_factor")
    if config.model_type not in ("gpt2", "gemma3"):
        gate_of(config)


def _ropes(config: Any) -> list[dict[str, Any]]:
    parameters = getattr(config, "rope_parameters", None) or {}
    return [rope for rope in parameters.values() if isinstance(rope, dict)] or [parameters]


def linear_scaling(config: Any) -> float:
    """The linear RoPE factor, if all layers share one.

    Gemma 3 scales only some layers, and its max_position_embeddings includes the factor.
    """
    ropes = _ropes(config.get_text_config())
    is_linear = all(rope.get("rope_type") == "linear" for rope in ropes)
    return max(1, min(rope.get("factor") or 1 for rope in ropes)) if is_linear else 1


def _context(config: Any) -> int:
    """Linear, YaRN and dynamic scaling reach past max_position_embeddings."""
    stated = config.max_position_embeddings
    context = stated * linear_scaling(config)
    for rope in _ropes(config):
        if rope.get("rope_type") in ("yarn", "dynamic"):
            original = rope.get("original_max_position_embeddings") or stated
            context = max(context, int(original * (rope.get("factor") or 1)))
    return int(context)


def _windows(config: Any) -> tuple[int | None, ...]:
    window = getattr(config, "sliding_window", None)
    if config.model_type in ("llama", "gpt2"):
        return (None,) * config.num_hidden_layers
    if config.model_type in ("mistral", "qwen3_moe"):
        return (window,) * config.num_hidden_layers
    if unknown := set(config.layer_types) - {"full_attention", "sliding_attention"}:
        raise AccelError(f"layers of type {unknown.pop()!r} are not supported")
    return tuple(window if kind == "sliding_attention" else None for kind in config.layer_types)
