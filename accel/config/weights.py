"""How a packed checkpoint is read."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from accel.config.schema import Choice, Options

WEIGHT_BITS = (2, 4, 6, 8)


class WidthOptions(Options, total=False):
    """Packed weights."""

    weight_bits: Annotated[int | None, Choice(WEIGHT_BITS)]
    """The bits that RRQ weights are read at (default: all that are stored)."""


class WeightOptions(WidthOptions, total=False):
    """Packed weights."""

    shortlist: Annotated[int | None, Field(ge=0, le=1024)]
    """How many of a packed head's largest logits are recomputed from its tied embedding table
    (default 32)."""
    activation_bits: Annotated[int | None, Choice((8, 16))]
    """What a CPU rounds the inputs of packed weights to. The default is 8, which is faster, if
    compress found that it adds under a tenth of the weights' own KL."""


@dataclass(frozen=True)
class WeightSettings:
    """None leaves the choice to the checkpoint."""

    weight_bits: int | None = None
    shortlist: int | None = None
    activation_bits: int | None = None
