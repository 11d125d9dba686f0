"""The prompt of `accel generate --document`."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from accel.config.documents import ATTUNER, COMEM, FolderOptions
from accel.data.encoding import decode_text
from accel.data.framing import encode_document, frame
from accel.errors import AccelError, explained
from accel.hf.cache import PagedCache
from accel.hf.documents.composing import LABEL, DocumentCache
from accel.hf.documents.memory import DocumentMemory
from accel.hf.documents.reading import read
from accel.hf.runtime import runtime_of
from accel.runtime.documents import warn_untrained
from accel.utils.progress import Progress, counter
from accel.utils.units import size

# About 16 million tokens.
MAX_BYTES = 64_000_000
# Tokens are seldom longer than this, so a longer text need not be tokenized to be refused.
_CHARACTERS_PER_TOKEN = 32


class Prepared(NamedTuple):
    """`cache` holds the `ids` up to the question. Of those, `tokens_read` were not stored."""

    ids: list[int]
    cache: PagedCache
    tokens_read: int


def read_texts(paths: Sequence[str]) -> list[str]:
    texts = []
    for path in (Path(name).expanduser() for name in paths):
        with explained(f"cannot read {path}", OSError), path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise AccelError(
                f"{path} is larger than the {size(MAX_BYTES)} that a document may have"
            )
        if raw.startswith((b"%PDF-", b"{\\rtf")):
            raise AccelError(f"{path} is PDF or RTF; save it as plain text")
        # What an editor adds unseen must change neither the answer nor the stored file.
        text = unicodedata.normalize("NFC", decode_text(raw, path)).replace("\xa0", " ")
        texts.append("\n".join(line.rstrip(" \t") for line in text.split("\n")))
        if not texts[-1].strip():
            raise AccelError(f"{path} holds no text")
    return texts


def prompt_parts(
    tokenizer: Any, texts: Sequence[str], question: str, is_chat: bool, context: int
) -> list[list[int]]:
    """The start, each document and the question."""
    start, asked = frame(tokenizer, question, is_chat)
    if sum(map(len, texts)) <= context * _CHARACTERS_PER_TOKEN:
        parts = [start, *(encode_document(tokenizer, text) for text in texts), asked]
        if sum(map(len, parts)) < context:
            return parts
    raise AccelError(
        f"the documents and the question do not fit the model's context of {context} tokens; "
        "--documents comem reads only the chunks that a question needs"
    )


def composed(
    model: Any, parts: Sequence[list[int]], options: FolderOptions, progress: Progress
) -> Prepared:
    """Joining is lossy, and gains nothing without a folder or with a single document."""
    *known, asked = parts
    ids = [token for part in known for token in part]
    if not (folder := options.get("document_dir")):
        cache = read(runtime_of(model), ids, counter(progress, LABEL, len(ids)))
        return Prepared(ids + asked, cache, len(ids))
    documents = DocumentCache(model, folder, max_gb=options.get("document_gb"))
    given = [torch.tensor(part) for part in (known if len(known) > 2 else [ids])]
    cache = documents.compose(given, progress=progress)
    if cache.composition and not cache.is_adapted:
        warn_untrained(ATTUNER)
    return Prepared(ids + asked, cache, documents.tokens_read)


def recalled(
    model: Any,
    tokenizer: Any,
    texts: Sequence[str],
    question: str,
    is_chat: bool,
    options: FolderOptions,
    progress: Progress,
) -> Prepared:
    folder, gb = options.get("document_dir"), options.get("document_gb")
    (memory := DocumentMemory(model, tokenizer, folder, max_gb=gb)).add(texts, progress=progress)
    input_ids, cache, _ = memory.recall(question, chat=is_chat)
    if not cache.is_adapted:
        warn_untrained(COMEM)
    return Prepared(input_ids[0].tolist(), cache, memory.tokens_read)
