"""How the KV cache is stored."""

import re
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator, Field

from accel.config.schema import Choice, Options, overridden
from accel.errors import AccelError

EXACT, KV4_RL = "exact", "kv4-rl"
HADAMARD, OSCAR, BALANCED = TRANSFORMS = ("hadamard", "oscar", "balanced")
MAX_WINDOW = 1 << 20


def widths(kv: str) -> tuple[int, int]:
    """The bits of a key and of a value in a quantized format."""
    if kv == KV4_RL:
        return 4, 4
    if match := re.fullmatch(r"int([248])|k([248])v([248])", kv):
        return int(match[1] or match[2]), int(match[1] or match[3])
    raise AccelError(
        f"unknown kv format {kv!r}; choose exact, int8, int4, int2, kv4-rl, "
        "or key and value widths of 2, 4 or 8, as in k4v2"
    )


def _checked_format(kv: str) -> str:
    if kv != EXACT:
        widths(kv)
    return kv


class KVOptions(Options, total=False):
    """KV cache."""

    kv: Annotated[str, AfterValidator(_checked_format)] | None
    """The cache format: exact, int8, int4, int2, a mix such as k4v2, or kv4-rl."""
    kv_transform: Annotated[str | None, Choice(TRANSFORMS)]
    """The basis of a quantized cache. Only hadamard needs no calibration."""
    sinks: Annotated[int | None, Field(ge=0, le=MAX_WINDOW)]
    """How many first tokens also stay in 16 bits, and are never evicted (default 4; with kv4-rl
    16, in 8 bits)."""
    recent: Annotated[int | None, Field(ge=0, le=MAX_WINDOW)]
    """How many latest tokens are kept like the sinks (default 128)."""


@dataclass(frozen=True)
class KVSettings:
    kv: str = EXACT
    kv_transform: str = HADAMARD
    sinks: int = 0
    recent: int = 0

    @classmethod
    def resolve(
        cls, options: KVOptions, stored: "KVSettings | None" = None, transform: str = HADAMARD
    ) -> "KVSettings":
        """`transform` is the default where nothing is `stored`."""
        kv = options.get("kv") or (stored.kv if stored else EXACT)
        if kv == EXACT:
            if options.get("kv_transform"):
                raise AccelError("kv_transform applies to packed caches; choose one with kv")
            return cls()
        stored = None if stored and stored.kv == EXACT else stored
        # KV4-RL is defined by its own windows and by needing no calibration.
        if stored is None or (stored.kv == KV4_RL) != (kv == KV4_RL):
            defaults = cls(kv, stored.kv_transform if stored else transform, 4, 128)
            stored = cls(kv, HADAMARD, 16, 128) if kv == KV4_RL else defaults
        return overridden(stored, options)

    @property
    def is_exact(self) -> bool:
        return self.kv == EXACT

    @property
    def is_calibrated(self) -> bool:
        return self.kv_transform != HADAMARD

    def __str__(self) -> str:
        return EXACT if self.is_exact else f"{self.kv} {self.kv_transform}"
