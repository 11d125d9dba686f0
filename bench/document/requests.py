"""Requests about a document. The document comes first, so that all prompts share its cache."""

import re
from collections import Counter
from enum import StrEnum
from itertools import takewhile
from typing import Any, NamedTuple

from accel.data import prompts
from accel.errors import AccelError
from bench.core import passages

SUMMARIES = (
    "Summarise the text above.",
    "List the main points of the text above.",
    "Write a summary of the text above for someone who is new to the subject.",
    "In three paragraphs, sum up the text above.",
    "Give a detailed summary of the text above.",
)
# The words to replace come from the opening, so that a short answer reaches them.
OPENING_CHARACTERS = 1000


class Task(StrEnum):
    SUMMARY = "summary"
    EDIT = "edit"


class Requests(NamedTuple):
    """`prompts` are the ids of each of `texts` after the document, and all begin with `shared`."""

    texts: list[str]
    prompts: list[list[int]]
    shared: list[int]


def requests(tokenizer: Any, task: Task, text: tuple[str, str], tokens: int) -> Requests:
    """`text` is a name and the text whose first `tokens` are the document."""
    [ids] = passages.cut(tokenizer, *text, 1, tokens)
    document = tokenizer.decode(ids, skip_special_tokens=True)
    texts = _edits(document) if task is Task.EDIT else list(SUMMARIES)
    encoded = [prompts.encode_prompt(tokenizer, f"{document}\n\n{request}") for request in texts]
    # Every prompt keeps a token of its own, whose logits start the answer.
    columns = zip(*(prompt[:-1] for prompt in encoded), strict=False)
    shared = [column[0] for column in takewhile(lambda ids: len(set(ids)) == 1, columns)]
    return Requests(texts, encoded, shared)


def _edits(document: str) -> list[str]:
    words = Counter(re.findall(r"[^\W\d]{5,}", document[:OPENING_CHARACTERS]))
    if not words:
        raise AccelError("the document begins with no word of five letters to replace")
    return [
        f'Repeat the whole text above exactly, but replace "{word}" with "{word.upper()}".'
        for word, _ in words.most_common(len(SUMMARIES))
    ]
