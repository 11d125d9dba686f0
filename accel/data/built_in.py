"""Prompts made from templates, so that training needs no data set: chat, code, maths, documents."""

import random
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

_SHARES = {"chat": 0.6, "code": 0.25, "maths": 0.15}
_ENTRIES = tomllib.loads(Path(__file__).with_name("templates.toml").read_text(encoding="utf-8"))
# A repeated prompt is accepted only if this many draws are all repeats.
_TRIES = 20


def prompts(seed: int) -> Iterator[str]:
    """An endless mix, with hardly any repeats in the first tens of thousands."""
    return _draws(seed, _SHARES)


def openings(seed: int) -> Iterator[str]:
    """The first words of articles, stories, legal texts and source files, without end."""
    return _draws(seed, {"document": 1.0})


def _draws(seed: int, shares: dict[str, float]) -> Iterator[str]:
    rng, seen = random.Random(seed), set()

    def fill(blank: re.Match[str]) -> str:
        if blank[1] in _ENTRIES:
            return expand(rng.choice(_ENTRIES[blank[1]]))
        low, high = blank[1].split("-")
        return str(rng.randint(int(low), int(high)))

    def expand(template: str) -> str:
        return re.sub(r"\{([\w-]+)\}", fill, template)

    while True:
        (kind,) = rng.choices(list(shares), list(shares.values()))
        draws = [expand(f"{{{kind}}}") for _ in range(_TRIES)]
        prompt = next((draw for draw in draws if draw not in seen), draws[0])
        seen.add(prompt)
        yield prompt
