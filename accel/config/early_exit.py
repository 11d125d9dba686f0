"""Whether tokens may leave the model before its last layer."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from accel.config.draft import TIDE
from accel.config.schema import NONE, Choice, Options
from accel.errors import AccelError


class ExitOptions(Options, total=False):
    """Early exit."""

    early_exit: Annotated[str | None, Choice([TIDE, NONE])]
    """Skip a token's later layers where a router is sure of it. This changes the output."""
    exit_threshold: Annotated[float | None, Field(gt=0, le=1)]
    """How sure a router must be (default: calibrated to keep 99% of the model's tokens)."""


@dataclass(frozen=True)
class ExitSettings:
    """Without a threshold, the routers' own applies."""

    exit_threshold: float | None = None

    @classmethod
    def resolve(cls, options: ExitOptions, stored: "ExitSettings | None") -> "ExitSettings | None":
        threshold = options.get("exit_threshold")
        if (options.get("early_exit") or (TIDE if stored else NONE)) != NONE:
            return cls(threshold) if threshold else stored or cls()
        if threshold:
            raise AccelError("exit_threshold applies to early_exit='tide'")
        return None
