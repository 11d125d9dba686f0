"""Tiny checkpoints with recurrent layers or MLA, shaped as the published ones are."""

import json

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
    "deepseek_v2": {"num_hidden_layers": 2, "moe_layer_freq": 1, "n_group": 1, "topk_group": 1}
    | {"q_lora_rank": None, "rope_parameters": _YARN, "scoring_func": "softmax"},
    "nemotron_h": {"n_groups": 8, "layers_block_type": ["mamba", "attention", "mlp"] * 2},
    "glm4_moe_lite": {"first_k_dense_replace": 1, "topk_method": "noaux_tc"},
}
_VISION_TOKENS = ("vision_start", "vision_end", "image_pad", "video_pad")
VISION_START, VISION_END, IMAGE, VIDEO = range(tiny.VOCABULARY, tiny.VOCABULARY + 4)
_TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text or '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}{% endfor %}"
)
_PROCESSOR = {
    "processor_class": "Qwen3VLProcessor",
    "size": {"shortest_edge": 64 * 64, "longest_edge": 256 * 256},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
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


def with_vision(folder):
    """Qwen3.5 as it is published: in a wrapper with a vision tower, and with its processors."""
    text = zoo.config("qwen3_5_text", **CHANGES["qwen3_5_text"], vocab_size=VIDEO + 1).to_dict()
    vision = zoo.config("qwen3_5").vision_config.to_dict()
    vision |= {"depth": 1, "out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": []}
    ids = {"vision_start_token_id": VISION_START, "vision_end_token_id": VISION_END}
    ids |= {"image_token_id": IMAGE, "video_token_id": VIDEO}
    checkpoint("qwen3_5", folder, text_config=text, vision_config=vision, **ids)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"<|{name}|>" for name in _VISION_TOKENS], special_tokens=True)
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
    for name, kind in (
        ("preprocessor", {"image_processor_type": "Qwen2VLImageProcessor"}),
        ("video_preprocessor", {"video_processor_type": "Qwen3VLVideoProcessor"}),
    ):
        (folder / f"{name}_config.json").write_text(json.dumps(_PROCESSOR | kind))
    return folder
