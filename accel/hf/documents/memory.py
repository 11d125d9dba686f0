"""`DocumentMemory`, after CoMem: a chunk is stored as its state at one layer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from accel.compression.stages.documents import default_split
from accel.config.documents import COMEM
from accel.config.schema import Location
from accel.data.chunks import Index, chunks_of
from accel.data.framing import frame
from accel.errors import AccelError, explained
from accel.hf.cache import Composition, PagedCache
from accel.hf.document_adapters import digest_for
from accel.hf.own_layers import layers_of
from accel.hf.runtime import runtime_of
from accel.io.document_folder import DocumentFolder, key_of
from accel.io.tensor_files import Contents
from accel.probe.configs import bos_of
from accel.runtime.documents import check_length
from accel.utils.progress import Progress, counter, silent
from kvcache.documents.readings import Reading, readings_of
from kvcache.kernels import run_layer
from kvcache.quantization.codecs import exact_format
from kvcache.store import KVStore

CHUNK_TOKENS, CHUNKS = 256, 4
LABEL = "Reading"


class Recalled(NamedTuple):
    """`cache` holds all of `input_ids` `[1, tokens]` up to the question. `texts` are the chunks."""

    input_ids: torch.Tensor
    cache: PagedCache
    texts: list[str]


class DocumentMemory:
    """Holds more text than the model's context, and gives a question the chunks that it needs.

    Args:
        model: from `accel.load`. It reads better from a bundle with `documents="comem"`.
        folder, max_gb: as in `DocumentCache`. With None for the folder, nothing is stored, and a
            question reads the chunks that it retrieves.
        split: how many layers a chunk goes through when it is stored. A bundle has its own, and
            otherwise it is a third of them.

    Attributes:
        tokens_read: how many of the chunks' tokens were not in the folder, in all calls.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        folder: Location | None,
        *,
        max_gb: float | None = None,
        split: int | None = None,
    ) -> None:
        self._runtime = runtime = runtime_of(model)
        if not callable(tokenizer):
            raise AccelError(f"a memory needs the model's tokenizer, not {tokenizer!r}")
        if runtime.parts.eviction or runtime.parts.scan:
            raise AccelError("comem does not go with evict or scan; set them to 'none'")
        self._layers, self._tokenizer = layers_of(model, COMEM), tokenizer
        if not all(block.is_intact() for block in runtime.blocks()):
            raise AccelError("comem does not go with an adapter; merge that into the model first")
        part = runtime.parts.documents
        trained = part.split if part else 0
        self._split = (trained or default_split(runtime.depth)) if split is None else split
        if trained and self._split != trained:
            raise AccelError(f"the bundle's LoRA was trained for a split of {trained}, not {split}")
        if type(self._split) is not int or not 0 < self._split < runtime.depth:
            raise AccelError(f"split must be from 1 to {runtime.depth - 1}, not {self._split!r}")
        self._folder = None if folder is None else DocumentFolder(folder, max_gb)
        self.tokens_read = 0
        self._chunks: dict[str, list[int]] = {}
        self._texts: list[str] = []
        self._index: Index | None = None

    @property
    def nbytes(self) -> int:
        """The bytes of all chunks and parts in the folder."""
        return self._folder.nbytes if self._folder else 0

    def add(self, texts: str | Sequence[str], *, progress: Progress = silent) -> None:
        """Reads the chunks that the folder lacks.

        Args:
            progress: called with a label, the tokens read and the tokens to read.
        """
        texts = [texts] if isinstance(texts, str) else texts
        if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
            raise AccelError("a memory takes a text, or a list of texts")
        with explained("a text is not valid Unicode", UnicodeError):
            for text in texts:
                text.encode()
        size = min(CHUNK_TOKENS, self._runtime.model_spec.context // (2 * CHUNKS))
        chunks = dict(x for text in texts for x in chunks_of(self._tokenizer, text, size))
        readings = map(self._readings, chunks.values())
        missing = [own for own in readings if self._folder and not self._folder.use(self._key(own))]
        on_tokens = counter(progress, LABEL, sum(len(own[-1].ids) for own in missing))
        for own in missing:
            self._stored(own)
            on_tokens(len(own[-1].ids))
        self._chunks |= chunks
        self._texts = list(self._chunks)
        self._index = None

    @torch.no_grad()
    def recall(self, question: str, *, chunks: int = CHUNKS, chat: bool = True) -> Recalled:
        """A prompt of the best `chunks` and the question, and a new cache for `generate`.

        Args:
            chat: whether the prompt is in the model's chat template, if it has one.
        """
        if not isinstance(question, str) or not question.strip():
            raise AccelError("the question must be text, and not empty")
        if type(chunks) is not int or chunks < 1:
            raise AccelError(f"chunks must be a whole number of at least 1, not {chunks!r}")
        if not self._texts:
            raise AccelError("the memory is empty; add a text first")
        self._index = self._index or Index(self._texts)
        texts = [self._texts[number] for number in self._index.best(question, chunks)]
        start, asked = frame(self._tokenizer, question, chat)
        parts = [ids for ids in (start, *map(self._chunks.__getitem__, texts)) if ids]
        ids = [token for part in parts for token in part]
        self._runtime.check_context(len(ids) + len(asked))
        check_length(self._runtime.anatomy, len(ids))
        input_ids = torch.tensor([ids + asked], device=self._runtime.device)
        return Recalled(input_ids, self._resumed(parts), texts)

    def _resumed(self, parts: Sequence[list[int]]) -> PagedCache:
        """Runs the upper layers on all parts. The lower ones hold only the first."""
        runtime, (first, *others) = self._runtime, parts
        ids, adapter = [x for part in parts for x in part], digest_for(runtime, COMEM)
        skipped = [(len(ids) - len(first)) * (n < self._split) for n in range(runtime.depth)]
        cache = runtime.empty_cache(skipped=skipped)
        cache.store.begin([len(ids)], "prefill")
        angles = self._layers.angles(torch.arange(len(ids), device=runtime.device))
        x = self._embedded(first)
        for index, block in enumerate(runtime.blocks()):
            layer, batch = cache.store.operands(index)
            cos, sin = angles[index]
            if index < self._split:
                # These layers see the question right after the first part.
                batch, cos, sin = batch.only(0, len(first)), cos[-len(first) :], sin[-len(first) :]
                x = run_layer(block.decoder, layer, batch, "prefill", x, cos, sin)
                continue
            if index == self._split:
                x = torch.cat((x, *(self._states(own).to(x) for own in others)))
            decoder = block.adapted if adapter else block.decoder
            x = run_layer(decoder, layer, batch, "prefill", x, cos, sin)
        cache.commit_written(ids)
        cache.composition = Composition(0, len(ids), adapter, len(ids))
        return cache

    def _states(self, ids: list[int]) -> torch.Tensor:
        """`[tokens, hidden]`. A chunk that the folder has dropped is read again."""
        readings = self._readings(ids)
        found = self._folder and self._folder.get(self._key(readings))
        return found.tensors["states"] if found else self._stored(readings)

    @torch.no_grad()
    def _stored(self, readings: Sequence[Reading]) -> torch.Tensor:
        runtime, parts = self._runtime, []
        layers = runtime.model_spec.layers[: self._split]
        specs = [layer.stored_as(exact_format(runtime.dtype)) for layer in layers]
        for ids, skipped in readings:
            (store := KVStore(specs, runtime.device)).begin([len(ids)], "prefill")
            angles = self._layers.angles(torch.arange(len(ids), device=runtime.device))
            x = self._embedded(ids)
            for index, (cos, sin) in enumerate(angles[: self._split]):
                x = run_layer(
                    self._layers.decoders[index], *store.operands(index), "prefill", x, cos, sin
                )
            parts.append(x[skipped:])
        states = torch.cat(parts).to("cpu", torch.bfloat16)
        if self._folder:
            self._folder.put(self._key(readings), Contents({}, {"states": states}))
        self.tokens_read += len(states)
        return states

    def _embedded(self, ids: Sequence[int]) -> torch.Tensor:
        table = self._runtime.model.get_input_embeddings()
        x: torch.Tensor = table(torch.tensor(ids, device=self._runtime.device))
        return x

    def _readings(self, ids: list[int]) -> list[Reading]:
        return readings_of(ids, bos_of(self._runtime.anatomy.config), True)

    def _key(self, readings: Sequence[Reading]) -> str:
        return key_of("chunk", self._runtime.weights.value, self._split, readings)
