"""Accuracy on questions whose answer is a number, as in GSM8K (Cobbe et al., arXiv 2110.14168)."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from accel.data.samples import Sample, read_answered
from accel.errors import AccelError
from accel.utils.progress import Progress
from bench.core.candidates import FLOAT32, Candidate, check_length, load_reference
from bench.core.results import Row, Section
from bench.core.tasks import prompt_of
from bench.engines.answering import Answerer

BATCH = 8
FINAL_MARK = "####"
# A minus after a number subtracts, and commas only count between thousands.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)")


class Question(NamedTuple):
    prompt: Sample
    answer: Decimal


def final_number(text: str) -> Decimal | None:
    """The first number after the last `####`, or else the last number."""
    _, mark, ending = text.replace("−", "-").rpartition(FINAL_MARK)
    # Without a space before it, a full stop ends a sentence.
    if not (found := _NUMBER.findall(re.sub(r"(?<=[^\d\s$-])\.", " ", ending))):
        return None
    return Decimal(re.sub("[,$]", "", found[0 if mark else -1]))


def read_questions(path: str, field: str | None = None) -> list[Question]:
    questions = []
    for place, prompt, answer in read_answered(path, field):
        if (number := final_number(answer)) is None:
            raise AccelError(f"{place}: the answer has no number")
        is_worked = FINAL_MARK in answer or any(word.isalpha() for word in answer.split())
        if not is_worked and not _NUMBER.fullmatch(answer.replace("−", "-").strip().strip("$%")):
            raise AccelError(f"{place}: write the answer {answer.strip()!r} as a number like 1.5")
        questions.append(Question(prompt, number))
    return questions


def accuracy(
    chosen: Sequence[Candidate], questions: Sequence[Question], tokens: int, progress: Progress
) -> Section:
    checkpoint = chosen[0].checkpoint
    tokenizer = checkpoint.require_tokenizer()
    prompts = [prompt_of(tokenizer, question.prompt) for question in questions]
    check_length(checkpoint, max(map(len, prompts)) + tokens)

    def grade(name: str, model: Any) -> list[bool]:
        texts: list[str] = []
        for at in range(0, len(prompts), BATCH):
            rows = Answerer(model).answer(prompts[at : at + BATCH], tokens).rows
            texts += tokenizer.batch_decode(rows, skip_special_tokens=True)
            progress(f"Questions, {name}", len(texts), len(prompts))
        return [final_number(text) == q.answer for text, q in zip(texts, questions, strict=True)]

    right = {FLOAT32: grade(FLOAT32, load_reference(chosen[0]))}
    right |= {candidate.name: grade(candidate.name, candidate.load()) for candidate in chosen}
    rows = [{"setting": name} | graded(grades, right[FLOAT32]) for name, grades in right.items()]
    return Section("accuracy", f"Greedy answers of up to {tokens} tokens", rows)


def graded(right: Sequence[bool], reference: Sequence[bool]) -> Row:
    share, pairs = sum(right) / len(right), list(zip(right, reference, strict=True))
    return {
        "correct": sum(right),
        "questions": len(right),
        "accuracy": share,
        "standard_error": math.sqrt(share * (1 - share) / len(right)),
        "gained": pairs.count((True, False)),
        "lost": pairs.count((False, True)),
    }
