"""Keeps the accepted path of each verified tree."""

import ctypes
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from kvcache.descriptors import BatchPtr, LayerPtr, accel_keep_paths
from kvcache.layer import Batch, Layer
from kvcache.quantization.codecs import MAX_DECODE_TOKENS
from kvcache.trees import Paths, is_in_place
from quant.kernels import backends
from quant.native import REFERENCE, span
from quant.transfers import upload


def keep_paths(operands: Sequence[tuple[Layer, Batch]], paths: Paths) -> None:
    """Moves each path's rows, byte for byte, to the first slots of its sequence's new tokens.

    Args:
        operands: layers, each with the batch that wrote the trees. `lengths` is not updated.
    """
    if all(map(is_in_place, paths)):
        return
    sources = np.tile(np.arange(MAX_DECODE_TOKENS, dtype=np.int32), (len(paths), 1))
    for line, path in zip(sources, paths, strict=True):
        line[: len(path)] = path
    by_device = defaultdict(list)
    for pair in operands:
        by_device[pair[1].offsets.device].append(pair)
    for device, pairs in by_device.items():
        backend, sent = backends.backend_on(device), upload(sources, device)
        if backend == REFERENCE:
            for layer, batch in pairs:
                _reference(layer, batch, sent)
        elif backend == backends.TRITON:
            from kvcache.kernels.gpu import operators

            operators.keep_paths(pairs, sent)
        else:
            layers = (LayerPtr * len(pairs))(*(ctypes.pointer(x.descriptor) for x, _ in pairs))
            batches = (BatchPtr * len(pairs))(*(ctypes.pointer(x.descriptor) for _, x in pairs))
            accel_keep_paths(layers, batches, len(pairs), span(sent, torch.int32))


def _reference(layer: Layer, batch: Batch, sources: torch.Tensor) -> None:
    for sequence, head, length, tokens in batch.runs():
        old = length + sources[sequence, : tokens.stop - tokens.start].long()
        ends = (old, length + torch.arange(len(old), device=old.device))
        for pool in layer.pools:
            pool.move(*(batch.pool_places(sequence, head, at) for at in ends))
        for pages in layer.residuals if layer.spec.format.residual_pages else ():
            pages.move(*(layer.residual_places(batch.residuals[sequence], head, at) for at in ends))
