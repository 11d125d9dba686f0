"""Weight formats, by the names that `weights` and `head` take."""

from typing import TYPE_CHECKING

from quant.registry import Registry

if TYPE_CHECKING:
    from quant.methods.base import WeightFormat

WEIGHT_FORMATS: "Registry[type[WeightFormat]]" = Registry(
    {
        "int3": "quant.methods.scaled:Int3",
        "int4": "quant.methods.scaled:Int4",
        "int6": "quant.methods.scaled:Int6",
        "int8": "quant.methods.scaled:Int8",
        "nvfp4": "quant.methods.scaled:NVFP4",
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

INTEGER = "integer"
# From the narrowest up. One model may mix them.
INTEGER_FORMATS = ("int3", "int4", "int6", "int8")


def stored_format(method: str) -> "type[WeightFormat] | None":
    """The format that reads a checkpoint's `method`. There, "int4" is the head's format."""
    if method == INTEGER:
        return WEIGHT_FORMATS["int4"]
    return HEAD_FORMATS.get(method) or WEIGHT_FORMATS.get(method)
