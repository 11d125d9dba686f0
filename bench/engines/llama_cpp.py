"""llama.cpp with F16 or Q8_0 weights, through the optional `llama-cpp-python` and `gguf`."""

import ctypes
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from accel.errors import AccelError, warn
from accel.io.checkpoint import Checkpoint

# The cache's type, and whether flash attention is on. Quantized values need it.
CACHE_SETTINGS = {
    "f16 cache": ("F16", False),
    "f16 cache, flash": ("F16", True),
    "q8_0 cache, flash": ("Q8_0", True),
    "q4_0 cache, flash": ("Q4_0", True),
}
F16, Q8_0 = "F16", "Q8_0"
Q8_0_BLOCK = 32
PROMPT_CHUNK = 512
# As in llama.cpp's own lookup. The binding's default of 2 goes astray in a long document.
LONGEST_MATCH = 4


def check_device(device: torch.device) -> None:
    if device.type != "cpu":
        raise AccelError("--llama-cpp runs on the CPU, which is no peer of a GPU; add --device cpu")


def check(checkpoint: Checkpoint) -> None:
    try:
        import gguf  # noqa: F401
        import llama_cpp
    except ImportError as error:
        raise AccelError(f"--llama-cpp needs accel-llm's llama-cpp extra: {error}") from error
    llama_cpp._logger.set_verbose(False)
    llama_cpp.llama_backend_init()
    has_avx = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if has_avx and b"AVX2 = 1" not in llama_cpp.llama_print_system_info():
        raise AccelError(
            "this llama.cpp was built without AVX2 and is no fair peer; build it from source"
        )
    config = checkpoint.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise AccelError("--llama-cpp converts only Llama models with plain RoPE")


@contextmanager
def engine_maker(
    checkpoint: Checkpoint, kind: str = F16, layers: int | None = None
) -> Iterator["Weights"]:
    """Converts the checkpoint, or its first `layers`, to a temporary GGUF file and loads it."""
    check(checkpoint)
    import gguf
    import llama_cpp

    with ExitStack() as stack:
        path = Path(stack.enter_context(TemporaryDirectory())) / "model.gguf"
        _write_gguf(gguf, checkpoint.load_plain(), path, kind, layers)
        settings = llama_cpp.llama_model_default_params()
        handle = llama_cpp.llama_model_load_from_file(bytes(path), settings)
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
        vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.handle))
        return LlamaCpp(api, context, vocabulary, ids)


class LlamaCpp:
    def __init__(self, api: Any, context: Any, vocabulary: int, ids: list[int]) -> None:
        self._api, self._context, self._vocabulary = api, context, vocabulary
        self._cached: list[int] = []
        started = time.perf_counter()
        self.read(ids)
        self.prompt_seconds: float | None = time.perf_counter() - started

    def read(self, ids: Sequence[int]) -> None:
        for start in range(0, len(ids), PROMPT_CHUNK):
            self._feed(ids[start : start + PROMPT_CHUNK])

    def logits(self, index: int = -1) -> Any:
        """`[vocabulary]`, at position `index` of the last forward batch."""
        pointer = self._api.llama_get_logits_ith(self._context, index)
        return np.ctypeslib.as_array(pointer, (self._vocabulary,))

    def decode(self, tokens: int) -> None:
        for _ in range(tokens):
            self._feed([int(self.logits().argmax())])

    def step(self, token: int, drafts: int) -> list[int]:
        """One greedy pass after `token`, verifying up to `drafts` tokens. Returns the output."""
        draft: list[int] = []
        if drafts:
            lookup = self._api.llama_speculative.LlamaPromptLookupDecoding(LONGEST_MATCH, drafts)
            draft = lookup(np.array([*self._cached, token], dtype=np.intc)).tolist()
        start = len(self._cached)
        self._feed([token, *draft], scores_all=True)
        written = [int(self.logits(0).argmax())]
        while len(written) <= len(draft) and written[-1] == draft[len(written) - 1]:
            written.append(int(self.logits(len(written)).argmax()))
        self.rewind(start + len(written))
        return written

    def rewind(self, length: int) -> None:
        if length < len(self._cached):
            self._api.llama_memory_seq_rm(self._api.llama_get_memory(self._context), 0, length, -1)
            del self._cached[length:]

    def kv_bytes(self) -> None:
        return None

    def _feed(self, ids: Sequence[int], scores_all: bool = False) -> None:
        tokens = (self._api.llama_token * len(ids))(*ids)
        batch = self._api.llama_batch_get_one(tokens, len(ids))
        if scores_all:
            batch.logits = (ctypes.c_int8 * len(ids))(*[1] * len(ids))
        if status := self._api.llama_decode(self._context, batch):
            raise AccelError(f"llama.cpp failed to decode, with status {status}")
        self._cached += ids


def _write_gguf(gguf: Any, model: Any, path: Path, kind: str, layers: int | None) -> None:
    config = model.config
    model.model.layers = model.model.layers[:layers]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(len(model.model.layers))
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
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(model.model.layers))
    ragged = [n for n, p in model.named_parameters() if p.ndim == 2 and p.shape[1] % Q8_0_BLOCK]
    if kind == Q8_0 and ragged:
        warn(
            f"{len(ragged)} of llama.cpp's Q8_0 matrices stay in F16, which is slower: "
            f"their rows are no multiple of {Q8_0_BLOCK}"
        )
    for name, parameter in model.named_parameters():
        tensor = parameter.detach().to(torch.float16 if parameter.ndim == 2 else torch.float32)
        if ".q_proj" in name or ".k_proj" in name:
            # llama.cpp's RoPE pairs neighbouring channels.
            halves = tensor.unflatten(0, (-1, 2, config.head_dim // 2))
            tensor = halves.transpose(1, 2).flatten(0, 2)
        stored, values = names.get_name(name, try_suffixes=(".weight", ".bias")), tensor.numpy()
        if kind == Q8_0 and tensor.ndim == 2 and name not in ragged:
            blocks = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(stored, gguf.quants.quantize(values, blocks), raw_dtype=blocks)
        else:
            writer.add_tensor(stored, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
