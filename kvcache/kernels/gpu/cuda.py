"""Launches csrc/cuda/gather.cu through CuPy, on torch's stream."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from kvcache.quantization import planes

UNIT_BYTES, PLANE_THREADS, ROW_THREADS = 16, 128, 256


class CudaLaunch(NamedTuple):
    """The kernel takes the tensors' addresses and then the numbers. It fills the last tensor."""

    name: str
    grid: tuple[int, int]
    threads: int
    tensors: tuple[torch.Tensor, ...]
    numbers: tuple[int, ...]

    def run(self) -> None:
        import cupy

        device = self.tensors[-1].device
        stream = torch.cuda.current_stream(device)
        arguments = (*(np.uint64(x.data_ptr()) for x in self.tensors), *map(np.int64, self.numbers))
        with cupy.cuda.Device(device.index), cupy.cuda.Stream.from_external(stream):
            _kernel(self.name)(self.grid, (self.threads,), arguments)


def source_path() -> Path:
    """A wheel has a copy beside this file."""
    packaged = Path(__file__).with_name("gather.cu")
    return packaged if packaged.exists() else packaged.parents[3] / "csrc/cuda/gather.cu"


def plan_planes(
    store: torch.Tensor, depths: torch.Tensor, offsets: torch.Tensor, runs: torch.Tensor
) -> CudaLaunch:
    """The launch for `gather_planes`, which documents the shapes."""
    sizes = (n // UNIT_BYTES for n in (runs.shape[2], planes.SCALE_BYTES, planes.PLANE_BYTES))
    grid, tensors = (len(store), depths.numel()), (store, depths, offsets, runs)
    return CudaLaunch("gather_planes", grid, PLANE_THREADS, tensors, (depths.shape[1], *sizes))


def plan_rows(rows: torch.Tensor, chosen: torch.Tensor, out: torch.Tensor) -> CudaLaunch:
    """The launch for `gather_rows`, which documents the shapes."""
    row = out[0, 0].nbytes // UNIT_BYTES
    grid = (-(-chosen.numel() * row // ROW_THREADS), 1)
    return CudaLaunch("gather_rows", grid, ROW_THREADS, (rows, chosen, out), (*chosen.shape, row))


@functools.cache
def _kernel(name: str) -> Any:
    import cupy

    return cupy.RawKernel(source_path().read_text(encoding="utf-8"), name)
