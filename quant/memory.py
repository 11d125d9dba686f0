"""Returns a tensor's pages to the operating system. It does nothing outside Linux."""

import ctypes
import mmap
import sys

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
            address, length = ctypes.c_void_p(start), ctypes.c_size_t(pages * mmap.PAGESIZE)
            ctypes.CDLL(None).madvise(address, length, mmap.MADV_DONTNEED)
