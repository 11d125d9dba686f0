"""Training text in which a question must pick among several documents."""

import random
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from accel.data import recall
from accel.data.framing import encode, encode_document, frame

# `accel-bench documents` asks for other kinds of fact, in other words.
FACTS = (
    *(fact for fact in recall.FACTS if "{word}" not in fact[0]),
    ("{owner} was born in {year}.", "In which year was {owner} born?"),
    ("{name} repaired the {thing}.", "Who repaired the {thing}?"),
    ("The {word} project employs {count} people.", "How many people work on the {word} project?"),
    ("{owner} has moved to {name}.", "Where has {owner} moved to?"),
    ("{owner}'s favourite word is {other}.", "Which word does {owner} like best?"),
    ("Room {count} belongs to {name}.", "Whose is room {count}?"),
    ("The {thing} was made by {name} & Sons.", "Which firm made the {thing}?"),
    ("{owner}'s phone number is {count}-{year}.", "Tell me {owner}'s phone number."),
    ("The motto of {name} reads {other} {word}.", "Quote the motto of {name}."),
    ("Version {weight} of {name} came out on {date}.", "Which version of {name} came out?"),
    ("The {word} festival takes place in {name}.", "Where is the {word} festival held?"),
    ("{owner}'s shop sells mostly {other}.", "What does {owner}'s shop sell?"),
)
QUOTES = (
    'Complete this sentence from the text: "{}"',
    'How does the passage go on after "{}"?',
    'Find "{}" above, and quote the whole sentence.',
)
MOST_DOCUMENTS, KINDS_IN_A_SET, QUOTED_WORDS, ANSWER_TOKENS = 8, 3, 5, 32
FACT_SHARE, QUOTE_SHARE = 0.65, 0.25
_SENTENCE_END = re.compile(r"(?<=[.!?] )|(?<=\n)(?=\S)")


class Question(NamedTuple):
    """`ids` end with the answer, which has `answer_tokens`."""

    ids: list[int]
    answer_tokens: int


class DocumentSet(NamedTuple):
    """Each question follows the `start` and all `documents`, and sees no other question."""

    start: list[int]
    documents: list[list[int]]
    questions: list[Question]


class SetWriter:
    """Makes documents of `pieces`, which are token ids, and plants facts in them.

    The documents of a set have facts of the same kinds, so each distracts from the others. Other
    questions ask for a quotation, or have nothing to do with the documents, so that an adapter
    learns to leave them alone. Without a tokenizer, all are quotations.
    """

    def __init__(self, tokenizer: Any, pieces: Sequence[Sequence[int]]) -> None:
        self._tokenizer, self._rng = tokenizer, random.Random(0)
        self._ids = [token for piece in pieces for token in piece]
        texts = tokenizer.batch_decode(pieces, skip_special_tokens=True) if tokenizer else ()
        self._sentences = [x for text in texts for x in _SENTENCE_END.split(f"{text}\n") if x]
        self._words = sorted(set(re.findall(r"\b[a-z]{4,}\b", " ".join(texts)))) or ["word"]
        self._start = frame(tokenizer, "").start if tokenizer else []

    def draw(self, tokens: int, questions: int, context: int) -> DocumentSet:
        """Documents of about so many `tokens` in all. With a question, they fit the `context`."""
        count = self._rng.randint(2, MOST_DOCUMENTS)
        shares = [self._rng.uniform(1, 3) for _ in range(count)]
        lengths = [max(2, int(tokens * share / sum(shares))) for share in shares]
        documents, asked = (self._texts if self._tokenizer else self._bare)(lengths, questions)
        start, longest = self._start[: context // 4], context // 4
        asked = [Question(x.ids[-longest:], min(x.answer_tokens, longest - 1)) for x in asked]
        room = max(1, context // 2 // count)
        if sum(map(len, documents)) > context // 2:
            documents = [ids[:room] for ids in documents]
        return DocumentSet(start, documents, asked)

    def _texts(self, lengths: Sequence[int], count: int) -> tuple[list[list[int]], list[Question]]:
        rng, documents, facts, sentences = self._rng, [], [], []
        kinds, things = rng.sample(FACTS, KINDS_IN_A_SET), rng.sample(recall.THINGS, len(lengths))
        for length, thing in zip(lengths, things, strict=True):
            own, blanks = self._passage(length), self._blanks() | {"thing": thing}
            sentences += own
            for statement, question in kinds:
                facts.append((question.format(**blanks), statement.format(**blanks)))
                spacing = rng.choice(("{} ", "{}\n", "\n{}\n"))
                own.insert(rng.randint(0, len(own)), spacing.format(facts[-1][1]))
            documents.append(encode_document(self._tokenizer, "".join(own)))
        rng.shuffle(facts)
        quotable = [x.strip() for x in sentences if len(x.split()) > QUOTED_WORDS + 2]
        questions = []
        for _ in range(count):
            if (draw := rng.random()) < FACT_SHARE and facts:
                question, answer = facts.pop()
            elif draw < FACT_SHARE + QUOTE_SHARE and quotable:
                answer = rng.choice(quotable)
                question = rng.choice(QUOTES).format(" ".join(answer.split()[:QUOTED_WORDS]))
            else:
                question, *rest = self._passage(2 * ANSWER_TOKENS)
                answer = "".join(rest) or question
            ids = encode(self._tokenizer, answer)[:ANSWER_TOKENS]
            questions.append(Question(frame(self._tokenizer, question).question + ids, len(ids)))
        return documents, questions

    def _bare(self, lengths: Sequence[int], count: int) -> tuple[list[list[int]], list[Question]]:
        documents = [self._run_of(self._ids, length) for length in lengths]
        quoted = [self._run_of(self._rng.choice(documents), ANSWER_TOKENS) for _ in range(count)]
        return documents, [Question(ids, len(ids) // 2) for ids in quoted]

    def _run_of(self, ids: list[int], length: int) -> list[int]:
        return ids[(at := self._rng.randint(0, max(0, len(ids) - length))) : at + length]

    def _passage(self, tokens: int) -> list[str]:
        at, passage = self._rng.randrange(len(self._sentences)), list[str]()
        while tokens > 0:
            passage.append(self._sentences[(at + len(passage)) % len(self._sentences)])
            tokens -= max(1, len(encode(self._tokenizer, passage[-1])))
        return passage

    def _blanks(self) -> dict[str, str]:
        rng = self._rng
        word, other, name, owner = rng.choices(self._words, k=4)
        blanks = recall.random_blanks(rng) | {"word": word, "other": other}
        blanks |= {"year": str(rng.randint(1200, 2030)), "count": str(rng.randint(2, 999))}
        blanks["name"] = rng.choice((name, recall.made_up(rng))).title()
        return blanks | {"owner": rng.choice((owner.title(), blanks["owner"]))}
