"""Finds the documents in a request's prompt, and tells the scheduler where they end.

The ends go into SGLang's `extra_key`, which also keeps a joined prefix from any other request.
"""

import itertools
import re
from array import array
from typing import Any, NamedTuple

from accel.data.framing import encode
from accel.sglang.plan import Plan

MOST_DOCUMENTS = 1024
_PREFIX = "accel-documents:"
_KEY = re.compile(rf"{_PREFIX}([\d,]+):(.*)", re.DOTALL)


class Marks(NamedTuple):
    """`ends` has each part's, the first part's included. `own_key` is the client's `extra_key`."""

    ends: list[int]
    own_key: str

    @classmethod
    def of(cls, request: Any) -> "Marks | None":
        found = _KEY.fullmatch(request.extra_key or "")
        return found and cls([int(end) for end in found[1].split(",")], found[2])


def mark(tokenized: Any, manager: Any, request: Any, *args: Any, **kwargs: Any) -> None:
    """A hook on the tokenized request. A `ValueError` is a 400."""
    if not (plan := Plan.inherited()) or not plan.documents or not hasattr(tokenized, "extra_key"):
        return
    if (tokenized.extra_key or "").startswith(_PREFIX):
        raise ValueError(f"extra_key must not start with {_PREFIX}")
    if tokenized.input_ids is None or tokenized.input_embeds is not None:
        return
    # A chat arrives as ids, in which the separator's ends have merged with their neighbours.
    tokenizer, separator = manager.tokenizer, plan.documents.separator
    text = tokenizer.decode(tokenized.input_ids.tolist(), clean_up_tokenization_spaces=False)
    if not (count := text.count(separator)):
        return
    if count > MOST_DOCUMENTS + 1:
        raise ValueError(f"a prompt may have {MOST_DOCUMENTS} documents, and this has {count - 1}")
    _check(tokenized)
    if text.endswith(separator):
        raise ValueError(f"nothing follows the last {separator}; end the prompt with the question")
    parts, question = _parts_of(tokenizer, text.split(separator))
    tokenized.input_ids = array("q", itertools.chain(*parts, question))
    if ends := list(itertools.accumulate(len(ids) for ids in parts if ids)):
        tokenized.extra_key = f"{_PREFIX}{','.join(map(str, ends))}:{tokenized.extra_key or ''}"
    if tokenized.return_logprob and 0 <= tokenized.logprob_start_len < sum(map(len, parts)):
        raise ValueError("documents are not read again, so their tokens have no logprobs")


def _parts_of(tokenizer: Any, pieces: list[str]) -> tuple[list[list[int]], list[int]]:
    """The parts to join, and the ids that are read after them as usual.

    A piece with a special token spans a chat's turns, which must see what precedes them.
    """
    parts = [encode(tokenizer, pieces[0])]
    for piece in pieces[1:-1]:
        ids = encode(tokenizer, piece)
        if tokenizer.decode(ids, skip_special_tokens=True) != tokenizer.decode(ids):
            break
        parts.append(ids)
    return parts, encode(tokenizer, "".join(pieces[len(parts) :]))


def _check(tokenized: Any) -> None:
    given = {
        "a session": tokenized.session_params,
        "images or other media": tokenized.mm_inputs,
        "embedding overrides": tokenized.positional_embed_overrides,
        "token_indices_to_pool": tokenized.token_indices_to_pool,
        "multi-item scoring": tokenized.multi_item_delimiter_indices,
    }
    for name, value in given.items():
        if value is not None:
            raise ValueError(f"documents do not go with {name}")
