"""llama.cpp with F16 or Q8_0 weights, through the optional `llama-cpp-python` and `gguf`."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from accel.checkpoint import Checkpoint
from accel.errors import AccelError

# The cache's type, and whether flash attention is on. Quantized values need it.
CACHE_SETTINGS = {
    "f16 cache": ("F16", False),
    "f16 cache, flash": ("F16", True),
    "q8_0 cache, flash": ("Q8_0", True),
    "q4_0 cache, flash": ("Q4_0", True),
}
F16, Q8_0 = "F16", "Q8_0"
PROMPT_CHUNK = 512


@contextmanager
def engine_maker(checkpoint: Checkpoint, kind: str = F16) -> Iterator["Weights"]:
    """Converts the checkpoint to a temporary GGUF file and loads it."""
    try:
        import gguf
        import llama_cpp
    except ImportError as error:
        raise AccelError(f"--llama-cpp needs accel-llm's llama-cpp extra: {error}") from error
    llama_cpp._logger.set_verbose(False)
    llama_cpp.llama_backend_init()
    if (
        torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and b"AVX2 = 1" not in llama_cpp.llama_print_system_info()
    ):
        raise AccelError(
            "this llama.cpp was built without AVX2 and is no fair peer; build it from source"
        )
    with ExitStack() as stack:
        path = Path(stack.enter_context(TemporaryDirectory())) / "model.gguf"
        _write_gguf(gguf, checkpoint.load_plain(), path, kind)
        handle = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        if not handle:
            raise AccelError(f"llama.cpp cannot load {checkpoint.name}")
        stack.callback(llama_cpp.llama_model_free, handle)
        yield Weights(llama_cpp, handle, stack)


class Weights:
    def __init__(self, api: Any, handle: Any, cleanup: ExitStack) -> None:
        self.api, self.handle, self.cleanup = api, handle, cleanup

    def engine(self, setting: str, ids: list[int], capacity: int) -> "LlamaCpp":
        api, (cache_type, flash) = self.api, CACHE_SETTINGS[setting]
        settings = api.llama_context_default_params()
        settings.n_ctx = capacity
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.type_k = settings.type_v = getattr(api, f"GGML_TYPE_{cache_type}")
        settings.flash_attn_type = (
            api.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        context = api.llama_init_from_model(self.handle, settings)
        if not context:
            raise AccelError(f"llama.cpp refuses this model with its {setting}")
        self.cleanup.callback(api.llama_free, context)
        return LlamaCpp(
            api, context, api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.handle)), ids
        )


class LlamaCpp:
    def __init__(self, api: Any, context: Any, vocabulary: int, ids: list[int]) -> None:
        self._api, self._context, self._vocabulary = api, context, vocabulary
        started = time.perf_counter()
        for start in range(0, len(ids), PROMPT_CHUNK):
            self._feed(ids[start : start + PROMPT_CHUNK])
        self.prompt_seconds: float | None = time.perf_counter() - started

    def logits(self) -> Any:
        """`[vocabulary]`, after the last token."""
        return np.ctypeslib.as_array(
            self._api.llama_get_logits_ith(self._context, -1), (self._vocabulary,)
        )

    def decode(self, tokens: int) -> None:
        for _ in range(tokens):
            self._feed([int(self.logits().argmax())])

    def kv_bytes(self) -> None:
        return None

    def _feed(self, ids: list[int]) -> None:
        tokens = (self._api.llama_token * len(ids))(*ids)
        if status := self._api.llama_decode(
            self._context, self._api.llama_batch_get_one(tokens, len(ids))
        ):
            raise AccelError(f"llama.cpp failed to decode, with status {status}")


def _write_gguf(gguf: Any, model: Any, path: Path, kind: str) -> None:
    config = model.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise AccelError("--llama-cpp converts only Llama models with plain RoPE")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        tensor = parameter.detach().to(torch.float16 if parameter.ndim == 2 else torch.float32)
        if ".q_proj" in name or ".k_proj" in name:
            # llama.cpp's RoPE pairs neighbouring channels.
            tensor = (
                tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        stored, values = names.get_name(name, try_suffixes=(".weight", ".bias")), tensor.numpy()
        if kind == Q8_0 and tensor.ndim == 2:
            blocks = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(stored, gguf.quants.quantize(values, blocks), raw_dtype=blocks)
        else:
            writer.add_tensor(stored, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
