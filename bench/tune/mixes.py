"""The mixes of features, and which of them are worth a trial at the full length."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from accel.config.kv import EXACT

# WIDTHS, FORMATS and KEEPS are ordered from the least quality loss to the most.
WIDTHS = (8, 6, 4)
ARCHEAD, RRQ, FATHOM, KVZAP = "archead", "rrq", "fathom", "kvzap"
FORMATS = ("int8", "k8v4", "int4", "k4v2", "int2")
KEEPS = (0.5, 0.25, 0.125)
# A smaller gain may be noise, and is not worth more loss.
MARGIN = 1.03


@dataclass(frozen=True)
class Mix:
    """A choice on each of three axes: the weights, the cache's format, and the keys attended."""

    weight_bits: int | None = None
    has_packed_head: bool = False
    kv: str = EXACT
    keep: float | None = None
    scans: bool = False

    @property
    def weights(self) -> "Mix":
        return Mix(self.weight_bits, self.has_packed_head)

    @property
    def axes(self) -> tuple["Mix", ...]:
        """This mix split into one mix for each axis."""
        return self.weights, Mix(kv=self.kv), Mix(keep=self.keep, scans=self.scans)

    def __str__(self) -> str:
        names = (
            self.weight_bits and f"{RRQ}{self.weight_bits}",
            self.has_packed_head and ARCHEAD,
            self.kv != EXACT and self.kv,
            self.keep and f"keep {self.keep:g}",
            self.scans and FATHOM,
        )
        return ", ".join(str(name) for name in names if name) or "plain"


PLAIN = Mix()


def expected_kl(mix: Mix, kl: Mapping[Mix, float]) -> float:
    """Small, independent errors add up. `kl` has the KL of each single choice."""
    return sum(kl[choice] for choice in mix.axes)


def finalists(
    weights: Sequence[Mix],
    formats: Sequence[str],
    attentions: Sequence[Mix],
    is_allowed: Callable[[Mix], bool],
) -> list[Mix]:
    """Pairs each cache setting with the first of `weights` that the limits allow.

    The weights that are fastest on a short context stay fastest on a long one, while a cache's
    speed shows only at its length. Eviction and the scan go with the widest and the narrowest
    format that is allowed.
    """
    found = []
    for attention in (PLAIN, *attentions):
        allowed = []
        for kv in formats:
            mixes = (replace(w, kv=kv, keep=attention.keep, scans=attention.scans) for w in weights)
            allowed += [mix for mix in mixes if is_allowed(mix)][:1]
        found += allowed if attention == PLAIN else allowed[:1] + allowed[-1:]
    return [mix for mix in dict.fromkeys(found) if mix != PLAIN]
