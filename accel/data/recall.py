"""Training text with long-range recall. Without it, a scorer never learns to keep a fact."""

import random
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from accel.data import prompts

# A statement and its question. `accel-bench` asks for other kinds of fact, in other words.
FACTS = (
    ("{owner} paid {price} for the {thing}.", "How much did {owner} spend on the {thing}?"),
    ("The {thing} was delivered on {date}.", "When did the {thing} arrive?"),
    ("{owner}'s {thing} has the serial {serial}.", "Which serial is on the {thing}?"),
    ("Write to {owner} at {address}.", "Give me the address of {owner}."),
    ("The {thing} weighs {weight} kg.", "How heavy is the {thing}?"),
    ("We keep the manual of the {thing} in {path}.", "Where is the manual of the {thing}?"),
    ("{owner} calls the {thing} {word} {word}.", "What does {owner} call the {thing}?"),
    ("{owner} leaves at {time} with the {thing}.", "At what time does {owner} leave?"),
)
THINGS = (
    "boiler", "tractor", "violin", "printer", "canoe", "telescope", "oven", "ladder", "drone",
    "carpet", "generator", "piano", "tent", "camera", "kiln", "bicycle", "freezer", "loom",
)  # fmt: skip
MONTHS = ("January", "March", "April", "June", "August", "October", "November")
SYLLABLES = [first + second for first in "bdfghklmnprstvz" for second in "aeiou"]
REPEAT = "Repeat the text above exactly."
TOKENS_PER_FACT = 96
QUOTED_TOKENS, RANDOM_FACT_TOKENS = 3, 12


class Fact(NamedTuple):
    statement: list[int]
    question: list[int]


def made_up(rng: random.Random) -> str:
    return "".join(rng.choices(SYLLABLES, k=rng.randint(2, 3)))


def random_blanks(rng: random.Random) -> dict[str, str]:
    return {
        "owner": made_up(rng).title(),
        "thing": rng.choice(THINGS),
        "price": f"${rng.randrange(10, 9000)}.{rng.randrange(100):02}",
        "date": f"{rng.randint(1, 28)} {rng.choice(MONTHS)} {rng.randint(1950, 2030)}",
        "serial": "".join(rng.choices(string.ascii_uppercase + string.digits, k=8)),
        "address": f"{made_up(rng)}@{made_up(rng)}.example",
        "weight": f"{rng.uniform(1, 900):.1f}",
        "path": f"{made_up(rng)}/{made_up(rng)}.pdf",
        "time": f"{rng.randrange(24)}:{rng.randrange(60):02}",
    }


class Writer:
    """Makes documents of `pieces`, which are token ids. Without a tokenizer, facts are random."""

    def __init__(self, tokenizer: Any, pieces: Sequence[Sequence[int]]) -> None:
        self._tokenizer, self._rng = tokenizer, random.Random(0)
        special = set(tokenizer.all_special_ids if tokenizer else ())
        self._chats = [token for piece in pieces for token in piece]
        self._plain = [token for token in self._chats if token not in special]

    def repeated(self, length: int) -> list[tuple[list[int], range, range]]:
        """Chats that repeat a text of about this length, with the positions of both copies."""
        mark = "<<the text>>"
        start: list[int] = []
        middle: list[int] = []
        if self._tokenizer:
            messages = [{"role": "user", "content": f"{mark}\n\n{REPEAT}"}]
            chat = self._tokenizer.decode(prompts.encode_chat(self._tokenizer, messages))
            start, middle = (self._encode(part) for part in chat.split(mark))
        chats = []
        for text, _ in self._documents(length):
            ids = [*start, *text, *middle, *text]
            first = range(len(start), len(start) + len(text))
            chats.append((ids, first, range(len(ids) - len(text), len(ids))))
        return chats

    def with_questions(self, length: int) -> list[list[int]]:
        """Documents of up to this length, whose last quarter asks for facts and quotes the rest."""
        documents = []
        for text, facts in self._documents(length * 3 // 4):
            ending: list[int] = []
            self._rng.shuffle(facts)
            while len(text) + len(ending) < min(length, len(text) * 4 // 3):
                if facts:
                    fact = facts.pop()
                    ending += fact.question + fact.statement
                at = self._rng.randrange(len(text))
                ending += self._encode("\nIt said:") + text[at : at + QUOTED_TOKENS]
            documents.append((text + ending)[:length])
        return documents

    def _documents(self, length: int) -> list[tuple[list[int], list[Fact]]]:
        documents, source, at = [], self._chats, 0
        while at < len(source):
            facts = [self._fact() for _ in range(max(1, length // TOKENS_PER_FACT))]
            room = max(1, length - sum(len(fact.statement) for fact in facts))
            text = source[max(0, min(at, len(source) - room)) :][:room]
            places = sorted((self._rng.randint(1, len(text)) for _ in facts), reverse=True)
            for place, fact in zip(places, facts, strict=True):
                text[place:place] = fact.statement
            documents.append((text[:length], facts))
            at += room
        return documents

    def _fact(self) -> Fact:
        rng = self._rng
        if not self._tokenizer:
            return Fact(rng.choices(self._plain, k=RANDOM_FACT_TOKENS), [])
        blanks = random_blanks(rng)
        statement, question = rng.choice(FACTS)
        while "{word}" in statement:
            other = self._tokenizer.decode(rng.choices(self._plain)).strip()
            statement = statement.replace("{word}", other if other.isalpha() else made_up(rng), 1)
        return Fact(
            self._encode(f" {statement.format(**blanks)}"),
            self._encode(f"\n{question.format(**blanks)}"),
        )

    def _encode(self, text: str) -> list[int]:
        if not self._tokenizer:
            return []
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
