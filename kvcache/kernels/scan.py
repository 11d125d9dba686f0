"""The bit-plane key scan and its top-k.

The native back ends round each block's products of query and scales to 8 bits, which adds far less
error than the codes do.
"""

import torch

from kvcache.descriptors import accel_scan
from kvcache.kernels import gather
from kvcache.quantization import planes
from quant.kernels import backends
from quant.native import BACKEND_IDS, NATIVE_BACKENDS, span


def scan(
    store: torch.Tensor,
    queries: torch.Tensor,
    depths: torch.Tensor,
    bits: float,
    tokens: range,
    count: int,
) -> torch.Tensor:
    """For each query, the `count` of these tokens whose keys score highest, in any order.

    Args:
        store: as in `kvcache.quantization.planes`, in host memory.
        queries: float32 `[heads, group, dim]`, in the store's basis.
        depths: uint8 `[heads, dim]`, how many planes of each channel are read.
        bits: an upper bound on the bits that a head reads per key, which sizes the GPU buffer.

    Returns:
        Int32 `[heads, group, count]`, on the queries' device.
    """
    if not 0 < count <= len(tokens) or tokens.stop > len(store) * planes.SEGMENT:
        raise ValueError(f"cannot take {count} of the tokens {tokens} from this store")
    store = store[: -(-tokens.stop // planes.SEGMENT)]
    if not gather.is_accessible(store, queries.device):
        return scan(store, queries.cpu(), depths.cpu(), bits, tokens, count).to(queries.device)
    backend = backends.backend_on(queries.device)
    if backend in NATIVE_BACKENDS:
        chosen = queries.new_empty(*queries.shape[:2], count, dtype=torch.int32)
        accel_scan(
            *(BACKEND_IDS[backend], span(store, torch.uint8), len(queries)),
            *(span(queries), span(depths, torch.uint8), tokens.start, tokens.stop),
            span(chosen, torch.int32),
        )
        return chosen
    if backend == backends.TRITON:
        from kvcache.kernels.gpu import scanning

        runs, offsets = gather.gather_planes(store, depths, bits)
        scores = queries.new_empty(*queries.shape[:2], tokens.stop)
        scanning.plan(runs, offsets, depths, queries, scores).run()
    else:
        scores = reference_scores(store, queries, depths)
    best = scores[..., tokens.start : tokens.stop].topk(count, sorted=False).indices
    return (best + tokens.start).int()


def reference_scores(
    store: torch.Tensor, queries: torch.Tensor, depths: torch.Tensor
) -> torch.Tensor:
    """Every token's score `[heads, group, tokens]`, for the arguments of `scan`."""
    parts = (planes.restored(segment[None], depths.cpu()) for segment in store)
    return torch.cat([queries @ keys.to(queries.device) for keys in parts], 2)
