"""Splits the user's text and prompts into a half for the search and a held-out half."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from accel.data.samples import read_samples
from accel.errors import AccelError
from bench.core import passages, tasks
from bench.core.log_probs import Passage
from bench.engines.answering import Prompts
from bench.quality import needles
from bench.quality.needles import Needle

SCORED, PASSAGES, PROMPTS = 256, 4, 6
# The KL from quantization is about the same at this context as at much longer ones.
SHORT_CONTEXT = 1024
BUILT_IN_TASKS = ("prose", "maths", "edit")


class Case(NamedTuple):
    """A passage, and the needles that are planted in its history."""

    passage: Passage
    needles: Sequence[Needle] = ()


class Text(NamedTuple):
    """`short` and `long` are from the first half of each text, and `held_out` from the second."""

    short: list[Case]
    long: Case
    held_out: list[Case]
    prompts: Prompts
    held_out_prompts: Prompts


def split(tokenizer: Any, data: Sequence[str], context: int, field: str | None = None) -> Text:
    def case(ids: list[int], planted: Sequence[Needle] = ()) -> Case:
        return Case(Passage(torch.tensor(ids), len(ids) - SCORED), planted)

    texts = passages.texts(data, field)
    first = {name: text[: len(text) // 2] for name, text in texts.items()}
    second = {name: text[len(text) // 2 :] for name, text in texts.items()}
    held_out = [
        case(*_with_needles(tokenizer, ids, index))
        for index, ids in enumerate(_cut(tokenizer, second, context))
    ]
    long = case(_cut(tokenizer, first, context)[0])
    short = [case(ids) for ids in _cut(tokenizer, first, min(context, SHORT_CONTEXT))]
    prompts = _prompts(tokenizer, data, field, context)
    return Text(short, long, held_out, prompts[0::2], prompts[1::2])


def _cut(tokenizer: Any, texts: dict[str, str], tokens: int) -> list[list[int]]:
    """Up to `PASSAGES`, from the texts in turn. If any text is too short, all are joined."""
    found = {name: _as_many_as_fit(tokenizer, text, tokens) for name, text in texts.items()}
    if not all(found.values()):
        found = {"all": _as_many_as_fit(tokenizer, "\n\n".join(texts.values()), tokens)}
    if not all(found.values()):
        raise AccelError(
            f"{' and '.join(texts)} must have {tokens:,} tokens in each half, one to choose with "
            "and one to confirm on; give more --data, or a shorter --context"
        )
    return tasks.round_robin(found)[:PASSAGES]


def _as_many_as_fit(tokenizer: Any, text: str, tokens: int) -> list[list[int]]:
    for count in range(PASSAGES, 0, -1):
        with suppress(AccelError):
            return passages.cut(tokenizer, "", text, count, tokens)
    return []


def _with_needles(tokenizer: Any, ids: list[int], index: int) -> tuple[list[int], list[Needle]]:
    """One of each kind, at depths that differ from passage to passage."""
    kinds, reach = list(needles.KINDS), needles.DEPTH * (1 - SCORED / len(ids))
    planted = [needles.needle_of(tokenizer, index * len(kinds) + n, k) for n, k in enumerate(kinds)]
    places = [(n + index) % len(kinds) + index / PASSAGES for n in range(len(kinds))]
    depths = [reach * place / len(kinds) for place in places]
    return needles.plant(ids, [*zip(depths, planted, strict=True)]), planted


def _prompts(tokenizer: Any, data: Sequence[str], field: str | None, context: int) -> Prompts:
    """The data's prompts, or built-in ones if it has too few. Plain text has none."""
    chats = [sample for path in data for sample in read_samples(path, field) if sample.messages]
    spread = chats[:: 1 + len(chats) // (8 * PROMPTS)]
    distinct = dict.fromkeys(tuple(tasks.prompt_of(tokenizer, sample)) for sample in spread)
    fitting: Prompts = [ids for ids in distinct if len(ids) <= min(context, SHORT_CONTEXT) - SCORED]
    if len(fitting) < 2 * PROMPTS:
        fitting = tasks.round_robin(tasks.tasks(tokenizer, (), BUILT_IN_TASKS))
    return fitting[: 2 * PROMPTS]
