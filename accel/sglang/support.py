"""Rejects unsupported versions, flags and models, before any process starts."""

from importlib import metadata
from typing import Any

import msgspec

from accel.errors import AccelError
from accel.io.packing_config import PackingConfig
from accel.probe.anatomy import anatomy_of
from accel.probe.configs import ropes_of
from accel.sglang import TESTED_VERSION

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gpt2")
# The gate functions that the linear kernel fuses, by their names in a transformers config.
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
# SGLang's settings that must keep their defaults, and what they turn on. Most read the pool as
# floats or move it elsewhere; the others have not been tested with the plugin.
REFUSED = {
    "disaggregation_mode": "disaggregation",
    "enable_hierarchical_cache": "HiCache",
    "enable_lmcache": "LMCache",
    "enable_flexkv": "FlexKV",
    "enable_unified_cache_external_linker": "an external cache",
    "enable_hisparse": "HiSparse",
    "enable_unified_memory": "unified memory",
    "enable_page_major_kv_layout": "another page layout",
    "enable_kv_cache_sharding": "a sharded cache",
    "prefill_only_disable_kv_cache": "serving without a cache",
    "kv_cache_dtype": "SGLang's own cache formats",
    "enable_streaming_session": "streaming sessions",
    "pp_size": "pipeline parallelism",
    "dcp_size": "context parallelism",
    "attn_cp_size": "context parallelism",
    "enable_prefill_cp": "context parallelism",
    "attn_dp_size": "data-parallel attention",
    "enable_two_batch_overlap": "two-batch overlap",
    "speculative_algorithm": "SGLang's own speculative algorithms, but has --draft",
    "dllm_algorithm": "diffusion language models",
    "enable_lora": "LoRA",
    "lora_paths": "LoRA",
    "model_impl": "another model implementation",
    "enable_torch_compile": "torch.compile",
    "startup_weight_load_mode": "loading weights in the background",
    "use_ray": "Ray",
}


def check_version() -> None:
    if (found := metadata.version("sglang").partition("+")[0]) != TESTED_VERSION:
        raise AccelError(f"the plugin is tested on SGLang {TESTED_VERSION} alone, not on {found}")


def check_settings(server_args: Any) -> None:
    defaults = {field.name: field.default for field in msgspec.structs.fields(server_args)}
    for name, feature in REFUSED.items():
        value = getattr(server_args, name)
        if value and value != defaults[name]:
            raise AccelError(f"accel does not go with {feature} (--{name.replace('_', '-')})")


def check_model(config: Any, ranks: int) -> None:
    """Takes a transformers config."""
    text = getattr(config, "text_config", config)
    if getattr(text, "kv_lora_rank", None):
        raise AccelError(f"accel does not serve MLA models, such as this {config.model_type}")
    kinds = set(getattr(text, "layer_types", None) or ())
    if kinds - {"full_attention"} or config.model_type.startswith("gemma3"):
        raise AccelError(
            f"accel does not serve hybrid models, and this {config.model_type} has layers of "
            f"type {', '.join(sorted(kinds))}"
        )
    if config.model_type not in MODEL_TYPES:
        raise AccelError(
            f"the {config.model_type!r} architecture is not supported in SGLang; "
            f"accel serves {', '.join(MODEL_TYPES)}"
        )
    if any(rope.get("partial_rotary_factor", 1) != 1 for rope in ropes_of(config)):
        raise AccelError("accel does not serve a model with a partial_rotary_factor")
    if config.model_type != "gpt2" and config.hidden_act not in ACTIVATIONS:
        raise AccelError(f"the {config.hidden_act!r} activation is not supported in SGLang")
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if dim != (spec := anatomy_of(config).spec.layers[0]).head_dim:
        raise AccelError(f"head size {dim} is not supported in SGLang; it must be a multiple of 16")
    if spec.query_heads % ranks or (spec.kv_heads % ranks and ranks % spec.kv_heads):
        raise AccelError(
            f"{spec.query_heads} query heads and {spec.kv_heads} KV heads cannot be "
            f"shared out among {ranks} ranks (--tp-size)"
        )


def check_packed(server_args: Any, config: Any, packing: PackingConfig) -> None:
    if config.model_type == "gpt2":
        raise AccelError("accel does not serve a packed GPT-2")
    if any(".experts." in name for name in packing.modules):
        raise AccelError("accel does not serve packed experts")
    if config.intermediate_size % server_args.tp_size:
        raise AccelError(
            f"the MLP's {config.intermediate_size} channels do not divide by --tp-size"
        )
    if server_args.quantization or server_args.load_format not in ("auto", "safetensors"):
        raise AccelError("a packed checkpoint does not go with --quantization or --load-format")


def check_aux_layers(layer_ids: tuple[int, ...], config: Any) -> None:
    """SGLang captures a layer's output as the next layer's input, in layer order."""
    if config.model_type == "gpt2":
        raise AccelError("SGLang does not capture GPT-2's layers for a drafter; use --draft lookup")
    last = config.num_hidden_layers - 1
    if list(layer_ids) != sorted(set(layer_ids) - {last}):
        raise AccelError(
            f"the drafter's target_layer_ids are {list(layer_ids)}, and SGLang captures only "
            f"rising ids below {last}"
        )
