"""Recall of planted facts. KL averages over all tokens, and hides a fact that is lost."""

import copy
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import torch

from accel.hf.cache import CACHE_KEYWORD
from accel.utils.progress import Progress
from bench.core import passages
from bench.core.candidates import FLOAT32, Candidate, check_length, load_reference
from bench.core.log_probs import Passage, continued, prefilled, without_attention_matrix
from bench.core.results import Row, Section
from bench.core.tracking import tracked

NAMES = ("Orion", "Lyra", "Draco", "Vega", "Cygnus", "Pegasus", "Altair", "Rigel")
# Needles lie in this first share of the text, clear of a default recent window.
DEPTH = 0.85
_WORDS = ("copper", "meadow", "lantern", "velvet", "harbor", "maple", "thunder", "walnut", "ribbon")
_TOWNS = ("Lisbon", "Nairobi", "Helsinki", "Adelaide", "Montreal", "Seville", "Osaka", "Dublin")
_PEOPLE = (("Alice", "Martin", "Irene", "Samuel", "Nora"), ("Fischer", "Okafor", "Moreau", "Grant"))
# No scorer is trained on these kinds of fact, nor on their wording.
KINDS: dict[str, Callable[[random.Random], object]] = {
    "secret code for": lambda rng: rng.randrange(10_000, 100_000),
    "passphrase for": lambda rng: " ".join(rng.sample(_WORDS, 2)),
    "home port of": lambda rng: rng.choice(_TOWNS),
    "captain of": lambda rng: " ".join(map(rng.choice, _PEOPLE)),
}


class Needle(NamedTuple):
    """Token ids. `asked` is the question and then the answer, which has `answer_tokens`."""

    planted: list[int]
    asked: list[int]
    answer_tokens: int
    depth: float = 0.0


def needle_of(tokenizer: Any, seed: int, kind: str = next(iter(KINDS))) -> Needle:
    def encode(text: str) -> list[int]:
        return list(tokenizer(text, add_special_tokens=False).input_ids)

    subject, answer = f"{kind} {NAMES[seed % len(NAMES)]}", f" {KINDS[kind](random.Random(seed))}"
    question = f"\n\nQuestion: What is the {subject}?\nAnswer: The {subject} is"
    asked = encode(question + answer)
    planted = encode(f"\nThe {subject} is{answer}.\n")
    return Needle(planted, asked, len(asked) - len(encode(question)))


def plant(haystack: list[int], needles: Sequence[tuple[float, Needle]]) -> list[int]:
    """The haystack with each needle at its depth, and no longer than before."""
    history = list(haystack)
    for depth, needle in sorted(needles):
        at = max(8, int(depth * len(haystack)))
        history[at:at] = needle.planted
    return history[: len(haystack)]


def cases(
    tokenizer: Any, name: str, text: str, tokens: int, count: int, is_varied: bool
) -> list[tuple[list[int], list[Needle]]]:
    """Texts with their needles: one code each, or if `is_varied` one of every kind."""
    kinds = list(KINDS)[: None if is_varied else 1]
    texts = -(-count // len(kinds))
    haystacks, found = passages.cut(tokenizer, name, text, min(texts, 4), tokens), []
    for at in range(texts):
        needles = []
        for n in range(at, count, texts):
            needle = needle_of(tokenizer, n, kinds[(n // texts + at) % len(kinds)])
            needles.append(needle._replace(depth=DEPTH * (n + 0.5) / count))
        ids = plant(haystacks[at % len(haystacks)], [(n.depth, n) for n in needles])
        found.append((ids, needles))
    return found


def is_recalled(log_probs: torch.Tensor, needle: Needle) -> bool:
    """Whether greedy decoding would write the whole answer, from `[asked, vocabulary]`."""
    count = needle.answer_tokens
    return log_probs[-count - 1 : -1].argmax(-1).tolist() == needle.asked[-count:]


def recall(
    chosen: Sequence[Candidate],
    name: str,
    text: str,
    tokens: int,
    count: int,
    progress: Progress,
    is_varied: bool = False,
) -> Section:
    """Each needle is asked for on its own, after its text has been prefilled."""
    checkpoint = chosen[0].checkpoint
    check_length(checkpoint, tokens + 64)
    planted = cases(checkpoint.require_tokenizer(), name, text, tokens, count, is_varied)
    # With a small vocabulary, a question takes more than those 64 tokens.
    room = checkpoint.model_spec.context - max(len(n.asked) for _, group in planted for n in group)
    if tokens > room:
        planted = cases(checkpoint.tokenizer, name, text, tokens := room, count, is_varied)

    def found(label: str, answers: Callable[[list[Passage]], Iterator[torch.Tensor]]) -> list[bool]:
        hits: list[bool] = []
        for ids, needles in tracked(planted, f"Needles, {label}", progress):
            asked = [Passage(torch.tensor(ids + needle.asked), tokens) for needle in needles]
            hits += map(is_recalled, answers(asked), needles)
        return hits

    hits = {FLOAT32: found(FLOAT32, partial(_plain_answers, load_reference(chosen[0])))}
    for candidate in chosen:
        hits[candidate.name] = found(candidate.name, partial(_answers, candidate.load()))
    depths = [needle.depth for _, needles in planted for needle in needles]
    rows: list[Row] = [
        {
            "setting": label,
            "found": sum(recalled),
            "needles": count,
            "share_of_dense": sum(recalled) / sum(hits[FLOAT32]) if any(hits[FLOAT32]) else None,
            **by_depth(depths, recalled),
        }
        for label, recalled in hits.items()
    ]
    title = f"Needles in {tokens:,} tokens of {name}, asked for after packing and eviction"
    return Section("needles", title, rows)


def by_depth(depths: Sequence[float], hits: Sequence[bool]) -> Row:
    """The share found in each quarter of the text that has a needle."""
    quarters: dict[int, list[bool]] = {}
    for depth, hit in sorted(zip(depths, hits, strict=True)):
        quarters.setdefault(int(4 * depth), []).append(hit)
    return {f"depth_{25 * n}_to_{25 * n + 25}": fmean(found) for n, found in quarters.items()}


@torch.no_grad()
def _plain_answers(plain: Any, asked: list[Passage]) -> Iterator[torch.Tensor]:
    with without_attention_matrix(plain):
        inputs = asked[0].inputs(0, asked[0].history, plain)
        cache = plain(**inputs, use_cache=True, logits_to_keep=1)
    for passage in asked:
        copied = {CACHE_KEYWORD: copy.deepcopy(cache[CACHE_KEYWORD])}
        yield plain(**passage.inputs(passage.history, len(passage.ids), plain), **copied).logits[0]


def _answers(model: Any, asked: list[Passage]) -> Iterator[torch.Tensor]:
    cache = prefilled(model, asked[0])
    return (continued(model, passage, copy.deepcopy(cache)) for passage in asked)
