"""Text to measure on. By default it comes with Python, and accel never calibrates on it."""

import importlib
import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from accel.data.prompts import as_paragraphs
from accel.data.samples import read_samples
from accel.errors import AccelError

CODE_MODULES = ("argparse", "tarfile", "zipfile", "logging", "subprocess", "pickle")
# Tokens are seldom longer than this, so it bounds how much text must be tokenized.
CHARACTERS_PER_TOKEN = 12


def language_reference() -> str:
    """Python's language reference, without the paragraphs that its topics repeat."""
    paragraphs = (paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def texts(data: Sequence[str] = (), field: str | None = None) -> dict[str, str]:
    """The user's files by name, or else prose and code."""
    if not data:
        code = "\n".join(inspect.getsource(importlib.import_module(name)) for name in CODE_MODULES)
        return {"prose": language_reference(), "code": code}
    names = [Path(path).name for path in data]
    return {
        name if names.count(name) == 1 else path: "\n\n".join(
            sample.text or as_paragraphs(sample.messages, sample.tools)
            for sample in read_samples(path, field)
        )
        for name, path in zip(names, data, strict=True)
    }


def joined(named: Mapping[str, str]) -> tuple[str, str]:
    """The names as one name, and the texts as one text."""
    return " and ".join(named), "\n\n".join(named.values())


def cut(tokenizer: Any, name: str, text: str, count: int, tokens: int) -> list[list[int]]:
    """`count` passages of `tokens` ids that do not overlap, spread evenly over the text."""
    share = len(text) // count
    passages = []
    for index in range(count):
        piece = text[index * share : index * share + min(share, tokens * CHARACTERS_PER_TOKEN)]
        ids = tokenizer(piece, verbose=False).input_ids
        if len(ids) < tokens:
            raise AccelError(f"{name} is too short for {count} passages of {tokens} tokens")
        passages.append(ids[:tokens])
    return passages
