"""Builds a drafter's network from the backbone and the parts that its shape asks for."""

from drafters.dflash.network import Network
from drafters.dflash.shape import HIDDEN_CONTEXT, Shape
from drafters.methods import METHODS
from drafters.methods.base import Method
from drafters.methods.kvshot import CacheReader


def assemble(shape: Shape) -> Network:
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
