"""Writes new tokens and attends, in the order that prefill or decode needs."""

import torch

from kvcache.kernels.attend import add_sinks_, attend, attend_partly
from kvcache.kernels.prefill import attend_prefill, may_have_history
from kvcache.kernels.rotary import Rotary
from kvcache.kernels.write import write
from kvcache.layer import Batch, Layer, Mode
from quant.kernels import backends


def write_and_attend(
    layer: Layer,
    batch: Batch,
    mode: Mode,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scale: float,
    sink_logits: torch.Tensor | None = None,
    writes: bool = True,
    rope: Rotary | None = None,
) -> torch.Tensor:
    """Stores the new tokens and returns their attention, `[tokens, query_heads, value_dim]`.

    In decode mode a token reads all others from the layer. In prefill mode the new tokens read
    each other unquantized. In Triton a decode step is three launches, and the rows of different
    tokens need not be adjacent.

    Args:
        queries: `[tokens, query_heads, dim]`, the sequences' new tokens, concatenated.
        keys, values: `[tokens, heads, dim or value_dim]`.
        sink_logits: as in `add_sinks_`.
        writes: of several layers that share these pages, only one writes: the first in decode mode,
            and the last in prefill mode.
        rope: if given, `queries` and `keys` are first normalised and rotated, in place.
    """
    if backends.backend_on(queries.device) == backends.TRITON:
        from kvcache.kernels.gpu import operators

        stored = values if writes else None
        rows = operators.NewRows(queries, keys if writes or rope else None, stored, rope)
        if mode == "decode":
            return operators.attend(layer, batch, rows, scale, True, None, sink_logits)
        if rope:
            # The write must wait until the history has been read, if there is one.
            rows = rows._replace(values=None) if may_have_history(batch) else rows
            operators.prepare(layer, batch, rows)
            writes = writes and rows.values is None
    elif rope:
        rope.apply_(queries, keys)
    if mode == "prefill":
        out = attend_prefill(layer, batch, queries, keys, values, scale, sink_logits)
    if writes:
        write(layer, batch, keys, values)
    if mode == "prefill":
        return out
    if sink_logits is None:
        return attend(layer, batch, queries, scale)
    out, log_sums = attend_partly(layer, batch, queries, scale, written=True)
    add_sinks_(out, log_sums, sink_logits)
    return out
