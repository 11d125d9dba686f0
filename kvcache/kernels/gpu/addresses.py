"""Where a layer's pages and table are: in a launch's arguments, or in memory under a CUDA graph."""

from typing import Any

import triton
import triton.language as tl

from kvcache.layer import Batch, Layer


def arguments(layer: Layer, batch: Batch) -> tuple[Any, ...]:
    """The arguments of `resolve`."""
    if batch.addresses is not None:
        return batch.addresses, None, None, None, None, None, 0
    pages = (layer.keys, layer.values, layer.residual_keys, layer.residual_values)
    held = [part.data for part in pages[: 4 if layer.spec.format.residual_pages else 2]]
    return None, *[*held, None, None][:4], batch.table, batch.table.shape[2]


@triton.jit
def resolve(
    addresses: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    residual_keys: tl.tensor,
    residual_values: tl.tensor,
    table: tl.tensor,
    columns: tl.tensor,
) -> tl.tuple:
    """The other arguments, or what `addresses` has in their place: see `addresses_of`."""
    if addresses is not None:
        table = tl.load(addresses + 4).to(tl.pointer_type(tl.int32))
        columns = tl.load(addresses + 5).to(tl.int32)
        pools = (_pages(addresses), _pages(addresses + 1))
        return pools, (_pages(addresses + 2), _pages(addresses + 3)), table, columns
    elif residual_keys is None:
        return (keys, values), (), table, columns
    else:
        return (keys, values), (residual_keys, residual_values), table, columns


@triton.jit
def _pages(address: tl.tensor) -> tl.tensor:
    # Without the hint, pages would be loaded a byte at a time.
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(tl.uint8)), 16)
