"""Additions to the DFlash backbone, by the names that `train-drafter --method` takes."""

from typing import TYPE_CHECKING

from quant.registry import Registry

if TYPE_CHECKING:
    from drafters.methods.base import Method

METHODS: "Registry[type[Method]]" = Registry(
    {
        "xpress": "drafters.methods.xpress:XPress",
        "dspine": "drafters.methods.dspine:DSpine",
        "dedit": "drafters.methods.dedit:DEdit",
        "flashmap": "drafters.methods.flashmap:FlashMap",
    }
)
