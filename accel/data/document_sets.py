"""Training text in which a question must pick among several documents."""

import random
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from accel.data import recall
from accel.data.framing import encode, encode_document, frame

# A statement up to its value, and its question. `accel-bench documents` has other words.
FACTS = (
    ("{owner}'s {kind} is", "Tell me {owner}'s {kind}."),
    ("{owner} has the {kind}", "Which {kind} does {owner} have?"),
    ("The {kind} that {owner} chose was", "Which {kind} did {owner} choose?"),
    ("{owner} calls the {kind}", "What does {owner} call the {kind}?"),
    ("For {owner}, the {kind} was set to", "How was the {kind} set for {owner}?"),
    ("The {kind} in {owner} goes by", "Name the {kind} in {owner}."),
    ("{owner} lists its {kind} as", "What does {owner} list as its {kind}?"),
    ("The {owner} {kind} is called", "What is the {owner} {kind} called?"),
    ("{owner} {kind}:", "Look up {owner} {kind}."),
    ("The {kind} given to {owner} is", "Which {kind} was given to {owner}?"),
    ("{owner} bought the {kind} from", "Who sold {owner} the {kind}?"),
    ("The {kind} at {owner} was", "What was the {kind} at {owner}?"),
)
VALUES = (
    *("{price}", "{date}", "{serial}", "{weight}", "{time}", "{number}", "{number}", "{word}"),
    *("{word} {other}", "{name}", "{name}", "{name} {surname}", "{word}-{number}"),
)
QUOTES = (
    'Complete this sentence from the text: "{}"',
    'How does the passage go on after "{}"?',
    'Find "{}" above, and quote the whole sentence.',
)
MOST_DOCUMENTS, MOST_KINDS, QUOTED_WORDS, ANSWER_TOKENS = 8, 5, 5, 24
# What the other questions cost would buy several choices among documents.
FACT_SHARE, QUOTE_SHARE = 0.9, 0.06
# Most facts are only restated, which takes a third of the tokens. A value's first token
# shows which document was chosen, and the rest is easy.
RESTATED_SHARE = 0.7
_SENTENCE_END = re.compile(r"(?<=[.!?] )|(?<=\n)(?=\S)")


class Question(NamedTuple):
    """`ids` end with the answer, which has `answer_tokens`. A fact's ends with its value."""

    ids: list[int]
    answer_tokens: int
    is_fact: bool = False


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
        self._names = sorted(set(re.findall(r"\b[A-Z][a-z]{3,}\b", " ".join(texts)))) or ["Name"]
        self._start = frame(tokenizer, "").start if tokenizer else []

    def draw(self, tokens: int, questions: int, context: int) -> DocumentSet:
        """Documents of about so many `tokens` in all. With a question, they fit the `context`."""
        count = self._rng.randint(2, MOST_DOCUMENTS)
        shares = [self._rng.uniform(1, 3) for _ in range(count)]
        lengths = [max(2, int(tokens * share / sum(shares))) for share in shares]
        documents, asked = (self._texts if self._tokenizer else self._bare)(lengths, questions)
        start, longest = self._start[: context // 4], context // 4
        asked = [
            Question(ids[-longest:], min(n, longest - 1), is_fact) for ids, n, is_fact in asked
        ]
        room = max(1, context // 2 // count)
        if sum(map(len, documents)) > context // 2:
            documents = [ids[:room] for ids in documents]
        return DocumentSet(start, documents, asked)

    def _texts(self, lengths: Sequence[int], count: int) -> tuple[list[list[int]], list[Question]]:
        rng, documents, facts, sentences = self._rng, [], [], []
        kinds = [
            (*rng.choice(FACTS), " ".join(rng.choices(self._words, k=rng.randint(1, 2))), value)
            for value in rng.choices(VALUES, k=min(MOST_KINDS, -(-count // len(lengths))))
        ]
        for length in lengths:
            own, owner = self._passage(length), self._name()
            sentences += own
            for *templates, kind, value in kinds:
                begun, question = (x.format(owner=owner, kind=kind) for x in templates)
                facts.append((question, begun, value := f" {value.format(**self._blanks())}"))
                spacing = rng.choice(("{}. ", "{}. ", "{}.\n", "\n{}\n"))
                own.insert(rng.randint(0, len(own)), spacing.format(begun + value))
            documents.append(encode_document(self._tokenizer, "".join(own)))
        rng.shuffle(facts)
        quotable = [x.strip() for x in sentences if len(x.split()) > QUOTED_WORDS + 2]
        questions: list[Question] = []
        while facts and len(questions) < count:
            if (draw := rng.random()) < FACT_SHARE:
                questions.append(self._about(*facts.pop()))
                continue
            if draw < FACT_SHARE + QUOTE_SHARE and quotable:
                answer = rng.choice(quotable)
                question = rng.choice(QUOTES).format(" ".join(answer.split()[:QUOTED_WORDS]))
            else:
                question, *rest = self._passage(2 * ANSWER_TOKENS)
                answer = "".join(rest) or question
            ids = encode(self._tokenizer, answer)[:ANSWER_TOKENS]
            questions.append(Question(frame(self._tokenizer, question).question + ids, len(ids)))
        return documents, questions

    def _about(self, question: str, begun: str, value: str) -> Question:
        start, end = encode(self._tokenizer, begun), encode(self._tokenizer, value)
        # Some tokenizers give a number's space a token of its own.
        end = end[: 1 + self._tokenizer.decode(end[:1]).isspace()]
        if self._rng.random() < RESTATED_SHARE:
            return Question(start + end, len(end), True)
        asked = frame(self._tokenizer, question).question
        return Question(asked + start + end, len(start) + len(end), True)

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

    def _name(self) -> str:
        return self._rng.choice((self._rng.choice(self._names), recall.made_up(self._rng))).title()

    def _blanks(self) -> dict[str, str]:
        word, other = self._rng.choices(self._words, k=2)
        number = str(self._rng.randrange(10 ** self._rng.randint(2, 6)))
        own = {"word": word, "other": other, "name": self._name(), "surname": self._name()}
        return recall.random_blanks(self._rng) | own | {"number": number}
