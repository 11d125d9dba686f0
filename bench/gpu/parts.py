"""The parts of the check, the most valuable first. Each is a function that yields rows."""

from typing import NamedTuple

# A part starts only with this share of its limit, since it would be killed while it compiles.
LEAST_SHARE = 0.8
# It needs SGLang and whole calls of its own, so it runs only by name, and resumes case by case.
SERVER = "server"


class Part(NamedTuple):
    """`function` is in this package, and takes a `Stage`.

    Attributes:
        seconds: its limit, for cold caches of Triton and inductor on 16 cores.
        is_timed: whether it needs the card to itself. The others run together.
        has_model: whether it runs a whole model. If not, Triton and its device are the defaults.
    """

    function: str
    seconds: float
    is_timed: bool = True
    has_model: bool = False


PARTS = {
    "steps": Part("steps.fused", 130, is_timed=False, has_model=True),
    "compiled-steps": Part("steps.compiled", 130, is_timed=False, has_model=True),
    "parity": Part("parity.run_tests", 130, is_timed=False),
    "graphs": Part("graphs.rejections", 130, is_timed=False),
    "replay": Part("graphs.replay", 130, is_timed=False),
    "disassembly": Part("disassembly.report", 130, is_timed=False),
    "attention": Part("attention.compare", 45),
    "decode": Part("decoding.short", 160, has_model=True),
    "prefill": Part("prefill.compare", 55, has_model=True),
    "long-decode": Part("decoding.long", 180, has_model=True),
    "drafter": Part("drafter.compare", 100, has_model=True),
    "packed-decode": Part("decoding.packed", 110, has_model=True),
    "evicting-decode": Part("decoding.evicting", 110, has_model=True),
    "packed": Part("packed.compare", 80),
    "eviction": Part("eviction.compare", 40),
    "scan": Part("scan.compare", 60),
    "sweep": Part("sweep.sweep", 240),
    SERVER: Part("server.measuring.compare", 570, has_model=True),
}


def turns(names: list[str]) -> list[list[str]]:
    """Groups the parts that run together."""
    groups: list[list[str]] = []
    for name in names:
        if groups and not (PARTS[name].is_timed or PARTS[groups[-1][0]].is_timed):
            groups[-1].append(name)
        else:
            groups.append([name])
    return groups


def limit_of(groups: list[list[str]], seconds_left: float, is_first: bool) -> float:
    """The first group's limit, with its share of any spare time, or 0 if it would not get far."""
    own, *later = (max(PARTS[name].seconds for name in group) for group in groups)
    if seconds_left < LEAST_SHARE * own and not is_first:
        return 0
    return min(seconds_left, max(own, seconds_left * own / (own + sum(later))))
