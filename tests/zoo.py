"""A tiny random model of any causal type, made by shrinking its default config."""

import inspect
import re
import sys

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from tests.tiny import END, PAD, VOCABULARY, error, plain

WINDOW = 24
# Today's popular families. Each is tried with every feature.
FAMILIES = (
    *("qwen3_5_text", "qwen3_5_moe_text", "gemma2", "gemma4_text", "gpt_oss", "deepseek_v3"),
    *("glm4_moe", "phi3", "olmo2", "smollm3", "llama4_text", "nemotron_h", "lfm2"),
    *("granitemoehybrid", "mimo_v2_flash"),
)
# By the pattern of a field's name. The first match counts, and None leaves the field as it is.
_SIZES = {
    r".*vocab(_size|_size_per_layer_input)?|ngram_vocab_size_base": VOCABULARY,
    r"hidden_size|d_model|n_embd|embedding_size|word_embed_proj_dim|lru_width|ple_embed_dim": 64,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size)|dff": 48,
    r"(swa_)?num_key_value_heads|num_global_key_value_heads|num_query_groups|kv_n_heads": 2,
    r"linear_num_key_heads|n_groups|num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts": 2,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r".*heads|n_head": 4,
    r"global_head_dim|kv_lora_rank|q_lora_rank|qk_nope_head_dim": 32,
    r"qk_head_dim": 48,
    r".*head_?dim|mamba_d_head|kv_channels|.*state_size|mamba_d_state|hidden_size_per.*": 16,
    r"rotary_dim|.*_rank|hc_lowrank|router_hidden_size|mamba_chunk_size|chunk_size": 8,
    r"(num|n_routed|num_local|moe_num)_experts|zero_expert_num": 4,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"sliding_window(_size)?|attention_chunk_size|attention_window_size|floor_scale": WINDOW,
    r"max_position_embeddings|n_positions|max_seq_len|original_max_position_embeddings": 1024,
    r"num_hidden_layers|n_layers?|num_layers|depth|decoder_layers|num_layers_per_stack": 4,
}
_TOKENS = {"pad_token_id": PAD, "eos_token_id": END, "bos_token_id": END}
_ALTERNATING = ["sliding_attention", "full_attention"] * 2
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_HEAD = {"head_dim": 16}
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_SHARED_KV = {"layer_types": _ALTERNATING, "num_kv_shared_layers": 2}
_MROPE = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
}
_MLA = {"num_key_value_heads": 4}
# What the patterns get wrong, and traits that a family's default config leaves off.
_CHANGES = {
    "bailing_hybrid": _HYBRID | {"n_group": 1},
    "bamba": {"attn_layer_indices": [1, 3]},
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3_text": {"layer_types": _ALTERNATING},
    "gemma3n_text": _SHARED_KV | {"intermediate_size": 48},
    "gemma2": {"attn_logit_softcapping": 2.0},
    "gemma4_text": _SHARED_KV | {"global_head_dim": 512},
    "glm4v_text": _MROPE,
    "glm_ocr_text": _MROPE,
    "mimo_v2_flash": {"head_dim": 48, "v_head_dim": 32},
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _HYBRID,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "ministral": _HEAD,
    "nemotron": {"num_key_value_heads": 2},
    "paddleocr_vl_text": _MROPE,
    "qwen2_5_vl_text": _MROPE,
    "qwen2_vl_text": _MROPE,
    "qwen2_vl_vision": {"embed_dim": 64},
    "qwen4_text": {"indexer_kv_heads": 1},
    "qwen4_moe_text": {"indexer_kv_heads": 1},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
}


def causal_types():
    """The types whose attention goes through `AttentionInterface`."""
    return [
        kind
        for kind, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
        if "ALL_ATTENTION_FUNCTIONS" in vars(sys.modules[getattr(transformers, name).__module__])
    ]


def config(kind, **changes):
    default = transformers.AutoConfig.for_model(kind)
    return type(default)(**_shrunk(default) | changes)


def model(kind, seed=0, **changes):
    """Norms and biases are random too, so that leaving one out changes the result."""
    built = config(kind, **changes)
    is_causal = (
        not hasattr(built, "text_config") or kind not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    )
    auto = (
        transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    )
    with torch.device("meta"):
        if (size := auto.from_config(built).num_parameters()) > 3e7:
            raise ValueError(f"{kind} still has {size:,} parameters")
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(seed)
        made = auto.from_config(built)
        for parameter in made.parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=0.12)
            else:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return made.bfloat16().eval()


def unpacked(source, packed):
    """The plain model with the weights that an 8-bit model holds, which are close to its own."""
    built, state = plain(source), packed.state_dict()
    for name, own in built.state_dict().items():
        assert torch.equal(own, state[name]) or error(state[name], own) < 0.01, name
    built.load_state_dict(state)
    return built


def _shrunk(default):
    """Lists with an entry for each layer are left to the config, which derives them again."""
    values = default.to_dict()
    fields = {}
    for name in values.keys() | inspect.signature(type(default)).parameters.keys():
        value = values.get(name)
        size = next((n for pattern, n in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if name in default.sub_configs and hasattr(getattr(default, name, None), "to_dict"):
            part = getattr(default, name)
            fields[name] = _shrunk(part) | {"model_type": part.model_type}
        elif name in _TOKENS:
            fields[name] = _TOKENS[name]
        elif re.fullmatch(r"(image|video)_token_(id|index)", name) and value in range(PAD):
            # A random prompt must not ask for an image.
            fields[name] = VOCABULARY - 1
        elif type(value) is int and size and value > 0:
            fields[name] = size
        elif name == "is_decoder":
            fields[name] = True
    return (
        fields | (_MLA if "kv_lora_rank" in fields else {}) | _CHANGES.get(default.model_type, {})
    )
