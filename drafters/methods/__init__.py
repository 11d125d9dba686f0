"""Ways for a drafter to see its own tokens, or the target's cache, on the DFlash backbone."""

from drafters.dflash.network import Network
from drafters.dflash.shape import HIDDEN_CONTEXT, Shape
from drafters.methods.base import Method
from drafters.methods.dedit import DEdit
from drafters.methods.dspine import DSpine
from drafters.methods.flashmap import FlashMap
from drafters.methods.kvshot import CacheReader
from drafters.methods.xpress import XPress

METHODS: dict[str, type[Method]] = {
    "xpress": XPress,
    "dspine": DSpine,
    "dedit": DEdit,
    "flashmap": FlashMap,
}


def assemble(shape: Shape) -> Network:
    """The backbone, with the parts that its shape asks for."""
    network = Network(shape)
    if shape.method:
        kind = METHODS[shape.method.name]
        network.add_module(kind.PREFIX, kind(shape))
    if shape.context != HIDDEN_CONTEXT:
        network.add_module("kv_reader", CacheReader(shape))
    return network


def method_of(network: Network) -> Method | None:
    return next((part for part in network.children() if isinstance(part, Method)), None)


def reader_of(network: Network) -> CacheReader | None:
    return next((part for part in network.children() if isinstance(part, CacheReader)), None)
