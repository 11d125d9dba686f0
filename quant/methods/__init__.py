"""Weight formats, by the names that `weights` and `head` take."""

from typing import TYPE_CHECKING

from quant.registry import Registry

if TYPE_CHECKING:
    from quant.methods.base import WeightFormat

WEIGHT_FORMATS: "Registry[type[WeightFormat]]" = Registry(
    {
        "rrq": "quant.methods.rrq:RRQ",
    }
)

HEAD_FORMATS: "Registry[type[WeightFormat]]" = Registry(
    {
        "archead": "quant.methods.archead:ARCHead",
        "archead-published": "quant.methods.archead:PublishedARCHead",
        "int4": "quant.methods.archead:Int4Head",
    }
)
