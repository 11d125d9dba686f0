"""Fetches plane runs and rows from host memory to the device that computes."""

import functools
import importlib.util

import torch
import torch.nn.functional as F

from kvcache.quantization import planes
from quant.kernels import backends


@functools.cache
def has_cupy() -> bool:
    return importlib.util.find_spec("cupy") is not None


def is_accessible(store: torch.Tensor, device: torch.device) -> bool:
    """Whether the device's own kernels can read this host memory."""
    if device.type != "cuda":
        return device.type == "cpu"
    return has_cupy() and store.is_pinned() and not backends.broken_reason(device)


def gather_planes(
    store: torch.Tensor, depths: torch.Tensor, bits: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Concatenates the byte runs that a scan reads. The arguments are those of `scan`.

    Returns:
        Uint8 `[segments, heads, room]`, and int32 `[heads, dim]` with each run's offset in it.
    """
    sizes = planes.run_bytes(depths)
    offsets = (sizes.cumsum(1) - sizes).int()
    room = int(bits / planes.SCALE_BITS) * planes.SCALE_BYTES
    if depths.is_cuda:
        from kvcache.kernels.gpu import cuda

        runs = depths.new_empty(*store.shape[:2], room)
        cuda.plan_planes(store, depths, offsets, runs).run()
        return runs, offsets
    is_read = torch.arange(planes.RECORD_BYTES, device=sizes.device) < sizes[..., None]
    parts = [store[:, head, mask] for head, mask in enumerate(is_read)]
    return torch.stack([F.pad(part, (0, room - part.shape[1])) for part in parts], 1), offsets


def gather_rows(rows: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    """The chosen rows `[heads, count, 2, dim]`, on the device of `chosen`.

    Args:
        rows: `[tokens, heads, 2, dim]`, contiguous.
        chosen: int32 `[heads, count]`.
    """
    if chosen.is_cuda and rows.is_cpu and is_accessible(rows, chosen.device):
        from kvcache.kernels.gpu import cuda

        out = chosen.new_empty(*chosen.shape, *rows.shape[2:], dtype=rows.dtype)
        cuda.plan_rows(rows, chosen.contiguous(), out).run()
        return out
    heads = torch.arange(len(chosen), device=rows.device)[:, None]
    return rows[chosen.to(rows.device), heads].to(chosen.device)
