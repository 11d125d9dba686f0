"""Advice to Linux about large tensors. Elsewhere these functions do nothing."""

import ctypes
import functools
import mmap
import sys
from typing import Any

import torch


def release(tensor: torch.Tensor) -> None:
    """Gives a tensor's memory back at once. Its values must never be read again.

    The tensors of a checkpoint share one mapped file, which otherwise stays resident until the
    last of them is gone, and so doubles the peak of a load.
    """
    if sys.platform == "linux" and tensor.is_cpu and tensor.is_contiguous():
        start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
        pages = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE
        if pages > 0:
            _madvise()(start, pages * mmap.PAGESIZE, mmap.MADV_DONTNEED)


@functools.cache
def _madvise() -> Any:
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return signature(("madvise", ctypes.CDLL(None)))
