"""The calibrated formats' grids."""

from quant.grids import Grid
from quant.methods import WEIGHT_FORMATS
from quant.methods.scaled import Scaled


def format_of(name: str) -> Scaled:
    found = WEIGHT_FORMATS[name]()
    assert isinstance(found, Scaled)
    return found


def grid_of(name: str, largest: float = 0.1) -> Grid:
    """For a matrix whose weights are no larger than this."""
    own = format_of(name)
    return own.grid(own.unit_for(largest), own.bits or 0)


GRIDS = {name: grid_of(name) for name in ("int3", "int4", "int6", "int8", "nvfp4")}
