"""Moves numbers between the host and a GPU without waiting for it."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch


def upload(numbers: Any, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Nested lists, an array or a CPU tensor, as a tensor on `device`. A CPU may share its memory.

    A copy from pageable memory, as in `torch.tensor(numbers, device="cuda")`, waits for all the
    work that the GPU has queued.
    """
    host = torch.as_tensor(numbers, dtype=dtype, device="cpu")
    if device.type != "cuda":
        return host.to(device)
    return host.pin_memory().to(device, non_blocking=True)


class Download:
    """A copy to the host that has been started. Only reading it early waits."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._host, self._done = tensor.to("cpu", non_blocking=tensor.is_cuda), None
        if tensor.is_cuda:
            self._done = torch.cuda.current_stream(tensor.device).record_event()

    @property
    def is_ready(self) -> bool:
        return self._done is None or bool(self._done.query())

    def tensor(self) -> torch.Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._host

    def tolist(self) -> list[Any]:
        return self.tensor().tolist()


class Mirror:
    """Int32 `arrays` on the host, and `tensors` on a device that `send` updates in one copy."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], device: torch.device) -> None:
        sizes = list(map(math.prod, shapes))
        # Triton compiles a kernel again for a tensor that does not start at 16 bytes.
        *starts, end = itertools.accumulate((size + -size % 4 for size in sizes), initial=0)
        host, parts = np.zeros(end, np.int32), list(zip(starts, sizes, shapes, strict=True))
        with torch.inference_mode(False):
            self._host = torch.from_numpy(host)
            self._sent = (
                self._host if device.type == "cpu" else self._host.new_empty(end, device=device)
            )
            self.tensors = [self._sent[at : at + size].view(shape) for at, size, shape in parts]
        self.arrays = [host[at : at + size].reshape(shape) for at, size, shape in parts]

    def send(self) -> None:
        overwrite(self._sent, self._host)


def overwrite(target: torch.Tensor, host: torch.Tensor) -> None:
    """As `upload`, into a tensor of the same shape. `host` may change as soon as this returns."""
    target.copy_(host.pin_memory() if target.is_cuda else host, non_blocking=target.is_cuda)
