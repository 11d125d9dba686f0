"""Rejects unsupported flags and models, before any process starts."""

from typing import Any

import msgspec
from sglang.srt.configs import model_config

from accel.config.model import Settings
from accel.errors import AccelError
from accel.io.packing_config import PackingConfig
from accel.probe.configs import text_config
from accel.probe.model_spec import ModelSpec
from accel.runtime import kv_specs
from drafters.sources import SOURCES

# The families whose SGLang modules have the names and shapes of a packed checkpoint's matrices.
PACKED_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "olmo2", "smollm3")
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
    "dllm_algorithm": "diffusion language models",
    "enable_torch_compile": "torch.compile",
    "startup_weight_load_mode": "loading weights in the background",
    "use_ray": "Ray",
}


def check_settings(server_args: Any) -> None:
    defaults = {field.name: field.default for field in msgspec.structs.fields(server_args)}
    for name, feature in REFUSED.items():
        value = getattr(server_args, name, None)
        if value and value != defaults[name]:
            raise AccelError(f"accel does not go with {feature} (--{name.replace('_', '-')})")


def check_model(
    server_args: Any, config: Any, spec: ModelSpec | None, is_cpu: bool
) -> dict[str, Any]:
    """Returns the server arguments that it needs. `config` is SGLang's, and `spec` the probe's."""
    ranks, layers = server_args.tp_size, spec.layers if spec else ()
    for layer in layers:
        if layer.query_heads % ranks or (layer.kv_heads % ranks and ranks % layer.kv_heads):
            raise AccelError(
                f"{layer.query_heads} query heads and {layer.kv_heads} KV heads cannot be "
                f"shared out among {ranks} ranks (--tp-size)"
            )
    if server_args.model_impl == "transformers" and any(layer.has_sinks for layer in layers):
        raise AccelError("--model-impl transformers would leave out this model's learned sinks")
    method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
    if is_cpu and method == "mxfp4":
        raise AccelError("SGLang runs MXFP4 experts only on a GPU")
    if is_cpu and reorders_keys(config):
        raise AccelError("SGLang runs Llama 4's RoPE and experts only on a GPU")
    sees_ahead = getattr(text_config(config), "use_bidirectional_attention", None) == "vision"
    if not (sees_ahead or config.model_type == "gemma3"):
        return {}
    if server_args.enable_multimodal:
        raise AccelError(
            "this model's image tokens attend in both directions, so accel serves only its text "
            "(--enable-multimodal)"
        )
    return {"disable_multimodal": True}


def reorders_keys(config: Any) -> bool:
    """Whether a head's channels lie in another order than in transformers."""
    return bool(config.model_type.startswith("llama4"))


def check_fitted(config: Any, methods: Settings, has_bundle: bool) -> None:
    is_fitted = methods.kv.is_calibrated or (has_bundle and (methods.eviction or methods.scan))
    if is_fitted and reorders_keys(config):
        raise AccelError(
            "SGLang reorders Llama 4's key channels, so what a bundle has fitted to them does not "
            "apply; serve the base model with --accel-kv"
        )


def has_windows(config: Any, spec: ModelSpec | None) -> bool:
    is_hybrid = model_config.is_hybrid_swa_model(config.architectures or [], text_config(config))
    return is_hybrid or not spec or any(spec.windows)


def check_unprobed(config: Any, methods: Settings, learns: bool) -> None:
    """For a model that only SGLang has, whose layers are not known until it is loaded."""
    names, text = config.architectures or [], text_config(config)
    traits = {
        "an encoder": model_config.is_encoder_decoder_model(names),
        "a sparse indexer": model_config.is_deepseek_dsa(config)
        or model_config.is_minimax_sparse(config),
        "a compressed cache": model_config.uses_compressed_kv_attention(config),
        "MLA that transformers lacks": getattr(text, "kv_lora_rank", None),
        "recurrent layers that transformers lacks": hasattr(type(text), "mamba2_cache_params"),
    }
    if found := [name for name, is_there in traits.items() if is_there]:
        raise AccelError(f"accel does not serve this {config.model_type!r}, which has {found[0]}")
    asked = {
        "evict": methods.eviction,
        "scan": methods.scan,
        "learn": learns,
        "early_exit": methods.early_exit,
        "a drafter": methods.draft not in (None, "auto", *SOURCES),
    }
    if found := [name for name, is_asked in asked.items() if is_asked]:
        raise AccelError(
            f"{found[0]} needs a model that accel can also run in transformers, "
            f"and this {config.model_type!r} is not one"
        )
    kv_specs.warn_if_poor(methods.kv)


def check_packed(server_args: Any, config: Any, packing: PackingConfig) -> None:
    if config.model_type not in PACKED_TYPES:
        raise AccelError(
            f"accel does not serve a packed {config.model_type!r}, only {', '.join(PACKED_TYPES)}"
        )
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
    last = text_config(config).num_hidden_layers - 1
    if list(layer_ids) != sorted(set(layer_ids) - {last}):
        raise AccelError(
            f"the drafter's target_layer_ids are {list(layer_ids)}, and SGLang captures only "
            f"rising ids below {last}"
        )
