"""Recall of one planted fact. KL averages over all tokens, and hides a fact that is lost."""

import random
from collections.abc import Sequence
from typing import Any

import torch

from accel.progress import Progress
from bench import passages
from bench.candidates import Candidate, check_length
from bench.quality import Passage, decoded_log_probs, plain_log_probs
from bench.results import Row, Section

NAMES = ("Orion", "Lyra", "Draco", "Vega", "Cygnus", "Pegasus", "Altair", "Rigel")
# Needles lie in this first share of the text, clear of a default recent window.
DEPTH = 0.85


def plant(tokenizer: Any, haystack: list[int], depth: float, seed: int) -> tuple[Passage, int]:
    """A passage whose scored part is the question and its answer, and the answer's length."""
    opening = f"The secret code for {NAMES[seed % len(NAMES)]} is"
    code = f" {random.Random(seed).randrange(10_000, 100_000)}"

    def encode(text: str) -> list[int]:
        return list(tokenizer(text, add_special_tokens=False).input_ids)

    needle, at = encode(f"\n{opening}{code}.\n"), max(8, int(depth * len(haystack)))
    history = [*haystack[:at], *needle, *haystack[at:]][: len(haystack)]
    question = f"\n\nQuestion: What is {opening[0].lower()}{opening[1:-3]}?\nAnswer: {opening}"
    asked = encode(question + code)
    return Passage(torch.tensor(history + asked), len(history)), len(asked) - len(encode(question))


def is_recalled(log_probs: torch.Tensor, passage: Passage, answer_tokens: int) -> bool:
    """Whether greedy decoding would write the whole answer, from `[scored, vocabulary]`."""
    return torch.equal(log_probs[-answer_tokens - 1 : -1].argmax(-1), passage.ids[-answer_tokens:])


def recall(
    chosen: Sequence[Candidate], name: str, text: str, tokens: int, count: int, progress: Progress
) -> Section:
    checkpoint = chosen[0].checkpoint
    check_length(checkpoint, tokens + 64)
    tokenizer = checkpoint.require_tokenizer()
    haystacks = passages.cut(tokenizer, name, text, min(count, 4), tokens)
    cases = [
        plant(tokenizer, haystacks[n % len(haystacks)], DEPTH * (n + 0.5) / count, n)
        for n in range(count)
    ]

    def found(label: str, score: Any, model: Any) -> int:
        hits = 0
        for done, (passage, answer_tokens) in enumerate(cases, 1):
            hits += is_recalled(score(model, passage), passage, answer_tokens)
            progress(f"Needles, {label}", done, count)
        return hits

    dense = "transformers float32"
    hits = {dense: found(dense, plain_log_probs, checkpoint.load_plain(torch.float32))}
    for candidate in chosen:
        hits[candidate.name] = found(
            candidate.name, lambda *case: decoded_log_probs(*case)[0], candidate.load()
        )
    rows: list[Row] = [
        {
            "setting": label,
            "found": n,
            "needles": count,
            "share_of_dense": n / hits[dense] if hits[dense] else None,
        }
        for label, n in hits.items()
    ]
    return Section(
        "needles", f"Needles in {tokens:,} tokens of {name}, asked for after packing", rows
    )
