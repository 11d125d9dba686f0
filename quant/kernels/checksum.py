"""One read of a buffer at the speed of memory: the ceiling that benchmarks compare with."""

import ctypes

import torch

from quant import native

_native_checksum = native.function(
    "accel_checksum", ctypes.c_int64, native.Span, ctypes.POINTER(ctypes.c_uint32)
)


def checksum(data: torch.Tensor) -> int:
    """The sum of the 32-bit words of a contiguous tensor of 256·n bytes, modulo 2³²."""
    backend = native.backend_for(data)
    if backend == native.REFERENCE:
        return int(data.view(-1).view(torch.int32).sum(dtype=torch.int32)) % 2**32
    total = ctypes.c_uint32()
    _native_checksum(native.BACKEND_IDS[backend], native.span(data, data.dtype), total)
    return total.value
