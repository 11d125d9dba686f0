"""Tiny checkpoints with recurrent layers or MLA, shaped as the published ones are."""

import torch

from tests import tiny, zoo

_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
_GATED_DELTA = {"head_dim": 64, "linear_key_head_dim": 32, "rope_parameters": _ROPE}
_MROPE = {"rope_parameters": _ROPE | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 256,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_ALTERNATING = {"layer_types": ["linear_attention", "full_attention"] * 2}
_QWEN = _GATED_DELTA | _ALTERNATING | {"full_attention_interval": 2}
_DEEPSEEK = {
    "num_hidden_layers": 2,
    "kv_lora_rank": 64,
    "rope_parameters": _YARN,
    # SGLang reads these of the published config, and transformers has no such fields.
    "moe_layer_freq": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
CHANGES = {
    "qwen3_5_text": _QWEN | _MROPE,
    "qwen3_5_moe_text": _QWEN | _MROPE,
    "qwen3_next": _QWEN,
    "deepseek_v3": _DEEPSEEK,
}


def model(kind, **changes):
    built = zoo.model(kind, **CHANGES.get(kind, {}) | changes)
    with torch.no_grad():
        # At their initial rates most heads forget within a token, and would hide a wrong state.
        for name, parameter in built.named_parameters():
            if name.endswith("A_log"):
                parameter.copy_(torch.linspace(-6, -1, len(parameter)))
    return built


def checkpoint(kind, folder, **changes):
    return tiny.save(model(kind, **changes), folder)
