"""Rejects unsupported versions, flags and models, before any process starts."""

from importlib import metadata
from typing import Any

import msgspec

from accel.errors import AccelError
from accel.io.packing_config import PackingConfig
from accel.probe.model_spec import ModelSpec
from accel.sglang import TESTED_VERSION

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
    "dllm_algorithm": "diffusion language models",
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


def check_model(config: Any, spec: ModelSpec | None, ranks: int) -> None:
    """`config` is SGLang's. `spec` is the probe's, if it could run transformers' model."""
    for layer in spec.layers if spec else ():
        if layer.query_heads % ranks or (layer.kv_heads % ranks and ranks % layer.kv_heads):
            raise AccelError(
                f"{layer.query_heads} query heads and {layer.kv_heads} KV heads cannot be "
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
