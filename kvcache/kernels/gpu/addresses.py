"""Where a layer's pages and table are: in a launch's arguments, or in memory under a CUDA graph."""

from typing import Any

import triton
import triton.language as tl

from kvcache.layer import Batch, Layer

PAGES = ("keys", "values", "residual_keys", "residual_values")
# Triton would compile a kernel again whenever one of these is 1 or a multiple of 16.
COUNTS = (
    *("columns", "sequences", "skipped", "tokens", "written", "programs", "residual_splits"),
    *("block_rows", "sinks", "recent", "residual_pages", "window", "drift_steps", "drift_pages"),
)


def arguments(layer: Layer, batch: Batch) -> dict[str, Any]:
    """The kernels' arguments for `resolve`."""
    named = dict.fromkeys((*PAGES, "table")) | {"located": batch.addresses, "columns": 0}
    if batch.addresses is not None:
        return named
    held = PAGES if layer.spec.format.residual_pages else PAGES[:2]
    named |= {name: getattr(layer, name).data for name in held}
    return named | {"table": batch.table, "columns": batch.table.shape[2]}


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
