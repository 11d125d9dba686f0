"""How a packed checkpoint is read."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from accel.config.schema import Choice, Options

WEIGHT_BITS = (2, 4, 6, 8)


class WidthOptions(Options, total=False):
    """Packed weights."""

    weight_bits: Annotated[int | None, Choice(WEIGHT_BITS)]
    """The bits that RRQ weights are read at (default 8). compress stores them all."""


class WeightOptions(WidthOptions, total=False):
    """Packed weights."""

    shortlist: Annotated[int | None, Field(ge=0, le=1024)]
    """How many of a packed head's largest logits are recomputed from its tied embedding table
    (default 32)."""


@dataclass(frozen=True)
class WeightSettings:
    """None leaves the choice to the checkpoint."""

    weight_bits: int | None = None
    shortlist: int | None = None
