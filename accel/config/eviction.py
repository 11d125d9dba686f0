"""Which tokens leave the cache."""

from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from accel.config.schema import NONE, Choice, Location, Options, overridden
from accel.errors import AccelError
from kvcache.eviction.policies import POLICIES


class EvictOptions(Options, total=False):
    """Eviction."""

    evict: Annotated[Location | None, Choice(POLICIES, [NONE], location="a scorer")]
    """The policy that drops tokens from the cache. compress trains those that need a scorer."""
    keep: Annotated[float | None, Field(gt=0, le=1)]
    """The share of tokens that eviction keeps, beside sinks and recent (default 0.25)."""
    kv_budget: Annotated[int | None, Field(ge=1)]
    """In place of keep: the tokens that each head holds after an eviction."""


@dataclass(frozen=True)
class EvictSettings:
    """One of `keep` and `kv_budget` is None."""

    evict: str
    keep: float | None = 0.25
    kv_budget: int | None = None
    sinks: int = 4
    recent: int = 128

    @classmethod
    def resolve(
        cls, options: EvictOptions, stored: "EvictSettings | None" = None
    ) -> "EvictSettings | None":
        """Also reads `sinks` and `recent` from the options, if they are there."""
        keep, budget = options.get("keep"), options.get("kv_budget")
        if keep and budget:
            raise AccelError("give keep or kv_budget, not both")
        if (name := options.get("evict") or (stored.evict if stored else NONE)) == NONE:
            if keep or budget:
                raise AccelError("keep and kv_budget apply to eviction; choose a policy with evict")
            return None
        settings = overridden(stored or cls(str(name)), options)
        if keep or budget:
            settings = replace(settings, keep=keep, kv_budget=budget)
        if settings.kv_budget and settings.kv_budget < settings.sinks + settings.recent:
            raise AccelError(
                f"kv_budget={settings.kv_budget} is below the {settings.sinks} sinks and "
                f"{settings.recent} recent tokens that always stay"
            )
        return settings

    def __str__(self) -> str:
        return f"{self.evict} {self.kv_budget or self.keep:g}"
