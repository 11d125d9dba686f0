"""Documents with planted facts, of kinds and in words that no adapter is trained on."""

import random
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from accel.data.framing import encode, encode_document, frame
from accel.errors import AccelError
from bench.core.passages import CHARACTERS_PER_TOKEN
from bench.quality.needles import KINDS, NAMES, Needle

# For the chat template, a question and its answer.
ROOM = 160
MORE_NAMES = (
    "Sirius", "Castor", "Pollux", "Antares", "Deneb", "Capella", "Spica", "Mira",
    "Canopus", "Procyon", "Regulus", "Bellatrix", "Arcturus", "Polaris", "Aquila", "Hydra",
)  # fmt: skip
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+")


class Fact(NamedTuple):
    """The answer has begun in `needle.asked`, so only the value is graded."""

    statement: str
    question: str
    needle: Needle


class Case(NamedTuple):
    texts: list[str]
    documents: list[list[int]]
    facts: list[Fact]


def fact_of(tokenizer: Any, kind: str, name: str, value: object) -> Fact:
    question, begun = f"What is the {kind} {name}?", f"The {kind} {name} is"
    asked = frame(tokenizer, question).question + encode(tokenizer, begun)
    answer = encode(tokenizer, f" {value}")
    return Fact(f"{begun} {value}.", question, Needle([], asked + answer, len(answer)))


def planted(text: str, statements: Sequence[str], rng: random.Random) -> str:
    """Each statement goes between two sentences."""
    gaps = [0, *(found.end() for found in _SENTENCE_END.finditer(text))]
    for at, statement in sorted(((rng.choice(gaps), x) for x in statements), reverse=True):
        text = f"{text[:at]}{statement} {text[at:]}"
    return text


def passage(tokenizer: Any, text: str, tokens: int, rng: random.Random) -> str:
    """So many tokens from a random place."""
    most = tokens * CHARACTERS_PER_TOKEN
    at = rng.randint(0, max(0, len(text) - most))
    if len(ids := encode(tokenizer, text[at : at + most])) < tokens:
        raise AccelError(
            f"the text is too short for {tokens:,} tokens; give a longer one with --data"
        )
    return str(tokenizer.decode(ids[:tokens]))


def case_of(tokenizer: Any, text: str, count: int, tokens: int, seed: int) -> Case:
    """`count` documents of about `tokens`. Each has every kind of fact, about its own subject."""
    rng, texts, facts = random.Random(seed), [], []
    taken: set[object] = set()
    for name in rng.sample(NAMES, count):
        own = []
        for kind, draw in KINDS.items():
            # A guess from the wrong document must be wrong.
            while (value := draw(rng)) in taken:
                pass
            taken.add(value)
            own.append(fact_of(tokenizer, kind, name, value))
        statements = [fact.statement for fact in own]
        room = max(1, tokens - len(encode(tokenizer, " ".join(statements))))
        texts.append(planted(passage(tokenizer, text, room, rng), statements, rng))
        facts += own
    return Case(texts, [encode_document(tokenizer, own) for own in texts], facts)


def long_case(tokenizer: Any, text: str, tokens: int, count: int) -> Case:
    """One text with `count` facts. Each shares its subject and its kind with others."""
    rng, subjects = random.Random(0), [(x, name) for name in (*NAMES, *MORE_NAMES) for x in KINDS]
    facts = [fact_of(tokenizer, kind, name, KINDS[kind](rng)) for kind, name in subjects[:count]]
    statements = [fact.statement for fact in facts]
    room = max(1, tokens - len(encode(tokenizer, " ".join(statements))))
    filled = planted(passage(tokenizer, text, room, rng), statements, rng)
    return Case([filled], [encode_document(tokenizer, filled)], facts)
