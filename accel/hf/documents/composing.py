"""`DocumentCache`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from accel.config.documents import ATTUNER
from accel.config.schema import Location
from accel.errors import AccelError, explained
from accel.hf.cache import Composition, PagedCache
from accel.hf.cache_files import cache_of, contents_of
from accel.hf.document_adapters import digest_for
from accel.hf.documents.reading import checked_ids, read
from accel.hf.fingerprint import fingerprint_of
from accel.hf.observed import ObservedTransformer
from accel.hf.runtime import runtime_of
from accel.io.document_folder import DocumentFolder, key_of
from accel.io.tensor_files import Contents
from accel.probe.configs import bos_of, fixed_rope_length
from accel.runtime import documents
from accel.utils.progress import Progress, counter, silent
from kvcache.documents.readings import readings_of
from kvcache.documents.rows import DocumentWriter, Tensors, placed
from kvcache.sparse.memory import NoRoomError

LABEL = "Reading"


class DocumentCache:
    """Reads each part of a prompt once, keeps it in a folder, and joins parts in any order.

    Args:
        model: from `accel.load`.
        folder: made if it is missing. Processes and models may share it.
        max_gb: the most that the folder holds (default 20). The least recently used parts go.

    Attributes:
        tokens_read: how many of the parts' tokens were not in the folder, in all calls.
    """

    def __init__(self, model: Any, folder: Location, *, max_gb: float | None = None) -> None:
        self._runtime, self._folder = runtime_of(model), DocumentFolder(folder, max_gb)
        self._bos, self.tokens_read = bos_of(self._runtime.anatomy.config), 0
        self._fingerprint: tuple[object, object] = None, None

    @property
    def nbytes(self) -> int:
        """The bytes of all parts in the folder."""
        return self._folder.nbytes

    @torch.no_grad()
    def compose(self, parts: Sequence[torch.Tensor], *, progress: Progress = silent) -> PagedCache:
        """A new cache that stands for these parts, in this order.

        The first is exact. The others were read without what precedes them, which loses accuracy.

        Args:
            parts: token ids, each `[tokens]`.
            progress: called with a label, the tokens read and the tokens to read.
        """
        runtime = self._runtime
        if not isinstance(parts, Sequence) or isinstance(parts, str):
            raise AccelError("parts must be a list of 1-D tensors of token ids")
        texts = [checked_ids(runtime, part, f"part {n + 1}") for n, part in enumerate(parts)]
        if not (texts := [ids for ids in texts if ids]):
            raise AccelError("the parts have no tokens")
        runtime.check_context(total := sum(map(len, texts)))
        first, *others = texts
        if others:
            documents.check_joinable(runtime.anatomy, bool(runtime.parts.eviction))
            documents.check_length(runtime.anatomy, total)
        adapter = digest_for(runtime, ATTUNER) if others else None

        how = (first[0] == self._bos, adapter)
        keys = [self._start_key(first), *(self._moved_key(ids, *how) for ids in others)]
        # A part has a file for the start and one for other places, and they age together.
        for twin in (self._moved_key(first), *map(self._start_key, others)):
            self._folder.use(twin)
        # All are fetched before any is written, which might drop them.
        found = {key: self._folder.get(key) for key in keys}
        missing = {key: ids for key, ids in zip(keys, texts, strict=True) if not found[key]}
        on_tokens = counter(progress, LABEL, sum(map(len, missing.values())))
        for key, ids in missing.items():
            if key == keys[0]:
                found |= self._read_start(ids, on_tokens)
            elif not found[key]:
                found |= self._read_moved(ids, on_tokens, *how)
        start, *moved = (contents for key in keys if (contents := found[key]))
        cache = cache_of(runtime, start, "the first part's file")
        if others:
            ids = [token for own in others for token in own]
            self._append(cache, ids, [contents.tensors for contents in moved])
            cache.composition = Composition(len(first), total, adapter)
        return cache

    def _append(self, cache: PagedCache, ids: Sequence[int], rows: Sequence[Tensors]) -> None:
        """Writes documents, which have these `ids` together, after the cache's one sequence."""
        runtime, store, start = self._runtime, cache.store, cache.get_seq_length()
        with explained("the documents do not fit in memory", NoRoomError):
            store.begin([len(ids)], "prefill")
        for index, device in enumerate(store.devices):
            like = torch.empty(0, dtype=runtime.dtype_on(device), device=device)
            store.write(index, *placed(rows, index, runtime.anatomy.ropes[index], start, like))
        cache.commit_written(ids)

    def _start_key(self, ids: list[int]) -> str:
        identity = self._runtime.identity
        if self._fingerprint[0] != identity:
            self._fingerprint = identity, fingerprint_of(self._runtime, identity)
        return key_of("start", self._fingerprint[1], ids)

    def _moved_key(
        self, ids: list[int], is_behind_bos: bool = False, adapter: str | None = None
    ) -> str:
        """No setting of a quantized cache changes the rows."""
        identity, readings = self._runtime.identity, readings_of(ids, self._bos, is_behind_bos)
        return key_of("moved", identity.weights, identity.kv.is_exact, adapter, readings)

    def _read_start(
        self, ids: list[int], on_tokens: Callable[[float], None]
    ) -> dict[str, Contents]:
        """The same pass serves the part elsewhere, unless it cannot move or needs adapters."""
        if self._can_move(ids) and not self._folder.use(self._moved_key(ids)):
            return self._read_moved(ids, on_tokens)
        self.tokens_read += len(ids)
        start = contents_of(self._runtime, read(self._runtime, ids, on_tokens))
        return self._kept({self._start_key(ids): start})

    def _read_moved(
        self,
        ids: list[int],
        on_tokens: Callable[[float], None],
        is_behind_bos: bool = False,
        adapter: str | None = None,
    ) -> dict[str, Contents]:
        runtime = self._runtime
        self._check_movable()
        writer = DocumentWriter(runtime.anatomy.ropes, runtime.parts.kv.settings.is_exact)
        *openings, last = readings_of(ids, self._bos, is_behind_bos)
        for reading in openings:
            writer.begin(reading.skipped)
            read(runtime, reading.ids, writer=writer, is_adapted=bool(adapter))
        writer.begin(last.skipped)
        cache = read(runtime, last.ids, on_tokens, writer, bool(adapter))
        self.tokens_read += len(ids)
        entries = {self._moved_key(ids, is_behind_bos, adapter): Contents({}, writer.tensors)}
        if last.ids == ids and not adapter:
            entries[self._start_key(ids)] = contents_of(runtime, cache)
        return self._kept(entries)

    def _kept(self, entries: dict[str, Contents]) -> dict[str, Contents]:
        for key, contents in entries.items():
            self._folder.put(key, contents)
        return entries

    def _can_move(self, ids: list[int]) -> bool:
        runtime = self._runtime
        try:
            if digest_for(runtime, ATTUNER):
                return False
            documents.check_joinable(runtime.anatomy, bool(runtime.parts.eviction))
            documents.check_length(runtime.anatomy, len(ids))
            self._check_movable()
        except AccelError:
            return False
        return True

    def _check_movable(self) -> None:
        if "movable" not in (derived := self._runtime.weights.derived):
            host = ObservedTransformer(self._runtime.model)
            documents.check_movable(host, fixed_rope_length(self._runtime.anatomy.config))
            derived["movable"] = True
