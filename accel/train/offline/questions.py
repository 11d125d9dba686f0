"""The order in which prompts are answered. It depends on the data and the seed alone."""

import itertools
import random
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from accel.data import built_in, prompts
from accel.data.samples import Sample
from accel.errors import AccelError, warn

HELD_OUT = 48
# At most this share of the user's prompts is held out.
HELD_OUT_SHARE = 0.125
PIECE_CHARACTERS = 1000


class Question(NamedTuple):
    """A repeated prompt gets a sampled answer, since its greedy one is known."""

    ids: tuple[int, ...]
    is_repeat: bool


def split(
    tokenizer: Any, samples: Sequence[Sample], built_in_share: float, max_tokens: int, seed: int
) -> tuple[list[Question], Iterator[Question]]:
    """The held-out prompts, and an endless stream of training prompts."""
    rng = random.Random(seed)
    # As Python's integers, the ids would take nine times the memory.
    encoded = (array("i", ids).tobytes() for s in samples for ids in _encode(tokenizer, s))
    given = list(dict.fromkeys(encoded))
    fitting = [ids for ids in given if len(_unpacked(ids)) <= max_tokens]
    if given and not fitting:
        raise AccelError(f"every prompt in the data is longer than {max_tokens} tokens")
    if len(fitting) < len(given):
        warn(f"{len(given) - len(fitting)} prompts of over {max_tokens} tokens are left out")
    if given and len(fitting) * HELD_OUT_SHARE < 1 and not built_in_share:
        warn(f"the data has only {len(fitting)} prompts, so built-in ones are added")
        built_in_share = 0.5
    share = built_in_share if given else 1.0
    rng.shuffle(fitting)
    generated = (
        tuple(prompts.encode_prompt(tokenizer, text)[-max_tokens:])
        for text in built_in.prompts(seed)
    )

    reserved = min(round(HELD_OUT * (1 - share)), int(len(fitting) * HELD_OUT_SHARE))
    held_out = list(map(_unpacked, fitting[:reserved]))
    held_out += itertools.islice(generated, round(HELD_OUT * share))

    def training() -> Iterator[Question]:
        from_data, seen = map(_unpacked, itertools.cycle(fitting[reserved:])), set()
        while True:
            ids = next(generated if rng.random() < share else from_data)
            if ids not in held_out:
                yield Question(ids, ids in seen)
                seen.add(ids)

    return [Question(ids, False) for ids in held_out], training()


def _unpacked(ids: bytes) -> tuple[int, ...]:
    return tuple(array("i", ids))


def _encode(tokenizer: Any, sample: Sample) -> Iterator[list[int]]:
    """A chat's last answer is left for the model to write. Plain text is split into prompts."""
    if sample.messages:
        yield prompts.encode_chat(tokenizer, sample.as_prompt().messages, sample.tools)
    for start in range(0, len(sample.text), PIECE_CHARACTERS):
        yield prompts.encode_prompt(tokenizer, sample.text[start : start + PIECE_CHARACTERS])
