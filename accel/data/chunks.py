"""Cuts a long text into chunks, and finds those that bear on a question."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from accel.data.framing import encode_document

# Scripts without spaces are matched by their single characters.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_TERM = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
# Where a chunk had best end, in this order.
_BREAKS = [re.compile(x) for x in (r"\n\s*\n", r"[.!?]\s|[。！？]", r"\n", r"\s")]
# Tokens are seldom longer than this, so it bounds how much text is tokenized at once.
_CHARACTERS_PER_TOKEN = 12


def chunks_of(tokenizer: Any, text: str, tokens: int) -> Iterator[tuple[str, list[int]]]:
    """Pieces of about so many tokens, with their ids. Each ends with a sentence if it can."""
    at = 0
    while piece := text[at : at + tokens * _CHARACTERS_PER_TOKEN]:
        while (count := len(encode_document(tokenizer, piece))) > tokens and len(piece) > 1:
            piece = piece[: max(1, len(piece) * tokens // (count + 1))]
        if at + len(piece) < len(text):
            ends = ([x.end() for x in mark.finditer(piece, len(piece) // 2)] for mark in _BREAKS)
            piece = piece[: next(filter(None, ends), [len(piece)])[-1]]
        at += len(piece)
        if piece.strip():
            yield piece, encode_document(tokenizer, piece)


class Index:
    """BM25 (Robertson and Zaragoza, 2009), by the bm25s library."""

    def __init__(self, texts: Sequence[str]) -> None:
        import bm25s

        self._count, self._bm25 = len(texts), bm25s.BM25()
        # The library needs a term, and no question has this one.
        self._bm25.index([_terms(text) or ["_"] for text in texts], show_progress=False)

    def best(self, question: str, count: int) -> list[int]:
        """The texts' numbers, in their own order. Of equals, the first are taken."""
        terms = _terms(question)
        scores = self._bm25.get_scores(terms) if terms else np.zeros(self._count)
        return sorted(np.argsort(-scores, kind="stable")[:count].tolist())


def _terms(text: str) -> list[str]:
    return _TERM.findall(text.casefold())
