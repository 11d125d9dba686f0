"""Refuses the adapters that SGLang would run as something else. It does not import SGLang."""

import math
from collections.abc import Mapping
from typing import Any

from accel.errors import AccelError

# Fields of a PEFT config that SGLang ignores, and what they turn on.
_IGNORED = {
    "alora_invocation_tokens": "activated LoRA",
    "alpha_pattern": "a lora_alpha for each module",
    "rank_pattern": "a rank for each module",
    "layer_replication": "replicated layers",
    "lora_bias": "biases",
    "trainable_token_indices": "trainable tokens",
    "use_dora": "DoRA",
}
# These starts change the model's own weights.
_CHANGING_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga")


def check_config(fields: Mapping[str, Any], name: str) -> None:
    """`fields` are those of the adapter's `adapter_config.json`."""
    if reason := _fault(fields):
        raise AccelError(f"the adapter {name} {reason}")


def scaling_of(fields: Mapping[str, Any]) -> float:
    """SGLang ignores rank-stabilized scaling (Kalajdzievski, 2023)."""
    rank = fields["r"]
    return float(fields["lora_alpha"] / (math.sqrt(rank) if fields.get("use_rslora") else rank))


def _fault(fields: Mapping[str, Any]) -> str | None:
    if (kind := str(fields.get("peft_type")).upper()) != "LORA":
        return f"is of the type {kind}, and SGLang serves only LORA"
    rank, alpha = fields.get("r"), fields.get("lora_alpha")
    if type(rank) is not int or rank < 1:
        return f"has r={rank!r}, which is not a whole number above 0"
    if not isinstance(alpha, int | float) or not math.isfinite(alpha):
        return f"has lora_alpha={alpha!r}, which is not a finite number"
    if used := [feature for field, feature in _IGNORED.items() if fields.get(field)]:
        return f"has {used[0]}, which SGLang does not apply; merge it into the model"
    if str(start := fields.get("init_lora_weights")).startswith(_CHANGING_STARTS):
        return f"was trained on weights that {start} had changed"
    if isinstance(targets := fields.get("target_modules"), list):
        parts = {str(target).rpartition(".")[2] for target in targets}
        if parts & {"q_proj", "k_proj", "v_proj"} and "q_proj" not in parts:
            return "adapts k_proj or v_proj without q_proj, which SGLang does not apply"
    return None
