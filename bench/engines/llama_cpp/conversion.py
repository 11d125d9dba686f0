"""Writes a checkpoint as an F16 GGUF file without a tokenizer, one tensor at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from accel.compression.weights.dense_checkpoint import DenseCheckpoint
from accel.errors import AccelError
from accel.io.checkpoint import Checkpoint
from bench.core.disk_cache import Tensors

# llama.cpp's name for each model type.
ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "smollm3": "smollm3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
}
# In these, llama.cpp's RoPE pairs neighbouring channels, and not those half a head apart.
PAIRS_NEIGHBOURS = ("llama", "smollm3")
# llama.cpp's SmolLM3 leaves RoPE out of every fourth layer, whatever the file says.
NO_ROPE_EVERY = 4


def check(checkpoint: Checkpoint) -> None:
    config, refusal = checkpoint.config, f"--llama-cpp cannot convert {checkpoint.name}"
    if not (architecture := ARCHITECTURES.get(config.model_type)):
        raise AccelError(f"{refusal}: it takes only {', '.join(ARCHITECTURES)} models")
    rope = config.rope_parameters["rope_type"]
    usual = [(index + 1) % NO_ROPE_EVERY > 0 for index in range(config.num_hidden_layers)]
    faults = {
        f"{rope} RoPE": rope != "default" and (rope, architecture) != ("llama3", "llama"),
        "sliding windows": any(checkpoint.model_spec.windows),
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        "other no_rope_layers": list(map(bool, getattr(config, "no_rope_layers", usual))) != usual,
        "quantized weights": bool(getattr(config, "quantization_config", None)),
    }
    if found := [fault for fault, holds in faults.items() if holds]:
        raise AccelError(f"{refusal}: it has {found[0]}")


def with_gguf_names(config: Any, tensors: Tensors) -> Tensors:
    import gguf

    # The other architectures' tensors are among Qwen3's, under the same names.
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.num_hidden_layers)
    found = {key: names.get_name(key, try_suffixes=(".weight", ".bias")) for key in tensors}
    if unknown := [key for key, name in found.items() if not name]:
        raise AccelError(f"llama.cpp has no place for the tensor {unknown[0]}")
    return {name: tensors[key] for key, name in found.items()}


def write(source: DenseCheckpoint, path: Path, progress: Callable[[int, int], None]) -> None:
    import gguf

    config = source.checkpoint.config
    architecture, head_size = ARCHITECTURES[config.model_type], _head_size(config)
    named = with_gguf_names(config, _parameters(source))
    if config.rope_parameters["rope_type"] == "llama3":
        named["rope_freqs.weight"] = _rope_divisors(source.checkpoint)

    writer = gguf.GGUFWriter(path, architecture)
    _describe(writer, config)
    for name, x in named.items():
        kind = np.dtype(np.float16 if x.ndim == 2 else np.float32)
        writer.add_tensor_info(name, x.shape, kind, x.numel() * kind.itemsize)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for done, name in enumerate(list(named), 1):
        # Once a tensor is dropped, its pages of the mapped file are no longer resident.
        x = named.pop(name)
        x = x.to(torch.float16 if x.ndim == 2 else torch.float32)
        if architecture in PAIRS_NEIGHBOURS and (".attn_q." in name or ".attn_k." in name):
            x = x.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
        writer.write_tensor_data(x.numpy())
        progress(done, done + len(named))
    writer.close()


def _parameters(source: DenseCheckpoint) -> Tensors:
    others = source.others([source.embedding, source.head])
    # Old checkpoints store RoPE's frequencies.
    tensors = {name: x for name, x in others if not name.endswith("inv_freq")}
    tables = [source.embedding] + [source.head] * (not source.is_tied)
    return tensors | {f"{name}.weight": source.matrix(name) for name in tables}


def _head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def _rope_divisors(checkpoint: Checkpoint) -> torch.Tensor:
    """`[head_size / 2]`: how many times more slowly each pair turns than in plain RoPE."""
    [scaled] = [x for name, x in checkpoint.anatomy.buffers.items() if name.endswith(".inv_freq")]
    theta = checkpoint.config.rope_parameters["rope_theta"]
    divisors: torch.Tensor = theta ** -(torch.arange(len(scaled)) / len(scaled)) / scaled
    return divisors


def _describe(writer: Any, config: Any) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
