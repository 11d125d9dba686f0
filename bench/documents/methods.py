"""The ways of getting from documents to a cache."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

import accel
from accel.config.documents import ATTUNER, COMEM
from accel.data.framing import frame
from accel.errors import AccelError
from accel.hf.cache import CACHE_KEYWORD, PagedCache
from accel.hf.runtime import runtime_of
from accel.resolve import locate, resolve
from bench.documents.blending import BlendingCache
from bench.documents.questions import Case, Fact

FULL, JOINED, RETRIEVED = "full prefill", "joined", "comem's chunks, prefilled"


class Method(NamedTuple):
    """`prepare` reads a case's documents, and gives what makes the cache for one of its facts.

    Attributes:
        is_per_question: whether that cache depends on the question.
    """

    model: Any
    prepare: Callable[[Case, Path], Callable[[Fact], PagedCache]]
    is_per_question: bool = False


class Retrieval(accel.DocumentMemory):
    """CoMem's baseline: the same chunks, read as any prompt."""

    def _resumed(self, parts: Sequence[list[int]]) -> PagedCache:
        return prefilled(self._runtime.model, [token for part in parts for token in part])


class Models(NamedTuple):
    """One model, plain and with each bundle's adapters."""

    tokenizer: Any
    plain: Any
    adapted: dict[str, Any]

    @property
    def memories(self) -> dict[str, Any]:
        """CoMem's contenders. Without its LoRA, the model stores the same layer."""
        trained = {COMEM: self.adapted[COMEM]} if COMEM in self.adapted else {}
        return {RETRIEVED: self.plain, f"{COMEM}, no LoRA": self.plain} | trained

    def memory(self, name: str, folder: Path) -> accel.DocumentMemory:
        model = self.memories[name]
        if name == RETRIEVED:
            return Retrieval(model, self.tokenizer, None)
        part = runtime_of(self.adapted.get(COMEM, model)).parts.documents
        return accel.DocumentMemory(
            model, self.tokenizer, folder, split=part.split if part else None
        )


def methods_of(models: Models, recomputed: float, has_comem: bool) -> dict[str, Method]:
    start = frame(models.tokenizer, "").start

    def whole(case: Case, folder: Path) -> Callable[[Fact], PagedCache]:
        ids = [token for part in (start, *case.documents) for token in part]
        return lambda fact: prefilled(models.plain, ids)

    def joining(model: Any, kind: Any = accel.DocumentCache, **options: Any) -> Method:
        def prepare(case: Case, folder: Path) -> Callable[[Fact], PagedCache]:
            documents = kind(model, folder, **options)
            first, *others = map(torch.tensor, (start, *case.documents))
            # They are first read in another order than they are asked in.
            accel.DocumentCache(model, folder).compose([first, *others[::-1]])
            return lambda fact: documents.compose([first, *others])

        return Method(model, prepare)

    def recalling(name: str) -> Method:
        def prepare(case: Case, folder: Path) -> Callable[[Fact], PagedCache]:
            (memory := models.memory(name, folder)).add(case.texts)
            return lambda fact: memory.recall(fact.question).cache

        return Method(models.memories[name], prepare, is_per_question=True)

    found = {FULL: Method(models.plain, whole), JOINED: joining(models.plain)}
    if recomputed:
        name = f"{recomputed:.0%} recomputed"
        found[name] = joining(models.plain, BlendingCache, share=recomputed)
    if ATTUNER in models.adapted:
        found[ATTUNER] = joining(models.adapted[ATTUNER])
    return found | {name: recalling(name) for name in models.memories if has_comem}


def load_models(sources: Sequence[str], options: dict[str, Any]) -> Models:
    located = [locate(source) for source in sources]
    if len({checkpoint.fingerprint() for checkpoint, _ in located}) > 1:
        raise AccelError("give one model, and bundles that were made from it")
    methods = [resolve({}, bundle).documents for _, bundle in located]
    if twice := [name for name in (ATTUNER, COMEM) if methods.count(name) > 1]:
        raise AccelError(f"two of the bundles have {twice[0]}; measure them one after the other")
    off: dict[str, Any] = dict.fromkeys(("draft", "evict", "scan", "early_exit"), "none")
    adapted = {
        name: accel.load(source, **options | off)
        for name, source in zip(methods, sources, strict=True)
        if name
    }
    plain = accel.load(sources[0], **options | off, documents="none")
    if len({runtime_of(model).parts.kv.settings for model in (plain, *adapted.values())}) > 1:
        raise AccelError("the bundles differ in their caches; choose one format with --kv")
    return Models(located[0][0].require_tokenizer(), plain, adapted)


@torch.no_grad()
def prefilled(model: Any, ids: Sequence[int], cache: PagedCache | None = None) -> PagedCache:
    """As `generate` reads a prompt, up to its first token."""
    cache = accel.new_cache(model) if cache is None else cache
    with cache.prefilling():
        inputs = torch.tensor([ids], device=model.device)
        model(inputs, logits_to_keep=1, **{CACHE_KEYWORD: cache}).logits.argmax().item()
    return cache


def forget_pages(folder: Path) -> None:
    """Drops the folder's files from the system's memory, so that they come from the disk."""
    for path in folder.iterdir() if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
