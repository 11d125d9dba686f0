"""llama.cpp in this process."""

import ctypes
import itertools
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from accel.errors import AccelError
from bench.core import timing
from bench.core.log_probs import Passage
from bench.core.timing import Timed
from bench.engines.llama_cpp import binding
from bench.engines.llama_cpp.settings import Setting

PROMPT_CHUNK = 512
# As in llama.cpp's own lookup. The binding's default of 2 goes astray in a long document.
LONGEST_MATCH = 4


class Library(ExitStack):
    """Starts engines, which share their weights, and frees them all when its block ends."""

    name = "llama.cpp"

    def __init__(self) -> None:
        super().__init__()
        self._api, self._models = binding.api(), dict[tuple[Path, bool], Any]()
        self.version = str(self._api.__version__)

    def engine(self, path: Path, setting: Setting, ids: Sequence[int], capacity: int) -> "LlamaCpp":
        """An engine that has read `ids`."""
        api, model = self._api, self._model(path, setting.repacks)
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_ubatch = capacity, setting.batch
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.type_k = settings.type_v = getattr(api, f"GGML_TYPE_{setting.cache.upper()}")
        flash = "ENABLED" if setting.flash else "DISABLED"
        settings.flash_attn_type = getattr(api, f"LLAMA_FLASH_ATTN_TYPE_{flash}")
        if not (context := api.llama_init_from_model(model, settings)):
            raise AccelError(f"llama.cpp refuses this model with its {setting}")
        self.callback(api.llama_free, context)
        vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        return LlamaCpp(api, context, vocabulary, ids)

    def decoding(
        self, path: Path, setting: Setting, ids: Sequence[int], tokens: int, rounds: int
    ) -> Timed:
        """Times `tokens` steps after `ids`, in each of `rounds` and a warm-up."""
        engine = self.engine(path, setting, ids, len(ids) + tokens * (rounds + 1))
        # Without repacking, that time would not show what it can do with a prompt.
        cells = {"prompt_seconds": engine.prompt_seconds} if setting.repacks else {}
        return Timed(lambda: timing.seconds_of(lambda: engine.decode(tokens)), cells)

    def prefill(self, path: Path, setting: Setting, ids: Sequence[int]) -> Timed:
        engine = self.engine(path, setting, (), len(ids))

        def seconds() -> float:
            engine.rewind(0)
            return timing.seconds_of(lambda: engine.read(ids))

        return Timed(seconds, {})

    def _model(self, path: Path, repacks: bool) -> Any:
        if (path, repacks) not in self._models:
            settings = self._api.llama_model_default_params()
            settings.n_gpu_layers, settings.use_extra_bufts = 0, repacks
            if not (model := self._api.llama_model_load_from_file(bytes(path), settings)):
                raise AccelError(f"llama.cpp cannot load {path}")
            self._models[path, repacks] = model
            self.callback(self._api.llama_model_free, model)
        return self._models[path, repacks]


class LlamaCpp:
    def __init__(self, api: Any, context: Any, vocabulary: int, ids: Sequence[int]) -> None:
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

    def log_probs(self, passage: Passage, kept: int = 0) -> torch.Tensor:
        """`[scored, vocabulary]`, of a passage whose first `kept` tokens are in the cache."""
        self.rewind(kept)
        self.read(passage.ids[kept : passage.history].tolist())
        rows = []
        for part in passage.ids[passage.history :].split(PROMPT_CHUNK):
            self.verify(part.tolist())
            rows += [torch.tensor(self.logits(index)) for index in range(len(part))]
        return torch.stack(rows).log_softmax(-1)

    def verify(self, ids: Sequence[int]) -> None:
        """One pass that keeps the logits of every token."""
        self._feed(ids, scores_all=True)

    def decode(self, tokens: int) -> None:
        for _ in range(tokens):
            self._feed([int(self.logits().argmax())])

    def go_to(self, ids: Sequence[int]) -> None:
        """Reads what the cache lacks of this text, and at least its last token."""
        pairs = zip(self._cached, ids[:-1], strict=False)
        self.rewind(kept := len([*itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]))
        self.read(ids[kept:])

    def lookup(self, text: Sequence[int], count: int) -> list[int]:
        source = self._api.llama_speculative.LlamaPromptLookupDecoding(LONGEST_MATCH, count)
        return [*source(np.array(text, dtype=np.intc)).tolist()]

    def step(self, token: int, draft: Sequence[int]) -> list[int]:
        """One greedy pass that verifies a draft after `token`. Returns the output."""
        start = len(self._cached)
        self.verify([token, *draft])
        written = [int(self.logits(0).argmax())]
        while len(written) <= len(draft) and written[-1] == draft[len(written) - 1]:
            written.append(int(self.logits(len(written)).argmax()))
        self.rewind(start + len(written))
        return written

    def rewind(self, length: int) -> None:
        if length < len(self._cached):
            self._api.llama_memory_seq_rm(self._api.llama_get_memory(self._context), 0, length, -1)
            del self._cached[length:]

    def _feed(self, ids: Sequence[int], scores_all: bool = False) -> None:
        tokens = (self._api.llama_token * len(ids))(*ids)
        batch = self._api.llama_batch_get_one(tokens, len(ids))
        if scores_all:
            batch.logits = (ctypes.c_int8 * len(ids))(*[1] * len(ids))
        if status := self._api.llama_decode(self._context, batch):
            raise AccelError(f"llama.cpp failed to decode, with status {status}")
        self._cached += ids
