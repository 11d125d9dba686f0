"""Sends numbers to a device without waiting for it."""

from typing import Any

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
