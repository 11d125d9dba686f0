"""Writes new tokens and attends, in the order that prefill or decode needs."""

import torch

from kvcache.kernels.attend import attend
from kvcache.kernels.prefill import attend_prefill
from kvcache.kernels.write import write
from kvcache.layer import Batch, Layer, Mode


def write_and_attend(
    layer: Layer,
    batch: Batch,
    mode: Mode,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    """Stores the new tokens and returns their attention, shaped as `queries`.

    In decode mode a token reads all others from the layer. In prefill mode the new tokens read
    each other unquantized.

    Args:
        queries: `[tokens, query_heads, dim]`, the sequences' new tokens, concatenated.
        keys, values: `[tokens, heads, dim]`.
    """
    if mode == "decode":
        write(layer, batch, keys, values)
        return attend(layer, batch, queries, scale)
    out = attend_prefill(layer, batch, queries, keys, values, scale)
    write(layer, batch, keys, values)
    return out
