"""Picks the back end for packed data: Triton on a GPU, otherwise `quant.native`'s choice."""

import functools
import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from quant import native

TRITON = "triton"
MIN_CAPABILITY = (8, 0)

_changes: dict[str, Any] | None = None
_broken: dict[torch.device, str] = {}


def backend_on(device: torch.device) -> str:
    if native.wants_reference() or device in _broken:
        return native.REFERENCE
    if _changes is not None and (device.type != "cpu" or os.environ.get("TRITON_INTERPRET") == "1"):
        return TRITON
    if device.type == "cuda" and not missing_reason(device):
        return TRITON
    return native.cpu_backend() if device.type == "cpu" else native.REFERENCE


def native_id() -> int | None:
    """The id of the CPU's native back end, if that is in use."""
    return (
        native.BACKEND_IDS.get(native.cpu_backend()) if _changes is None and not _broken else None
    )


def mark_broken(device: torch.device, reason: str) -> None:
    """Makes this device fall back to the reference back end."""
    _broken[device] = reason


def broken_reason(device: torch.device) -> str | None:
    return _broken.get(device)


@functools.cache
def missing_reason(device: torch.device) -> str | None:
    """Why the Triton back ends cannot run on this device, if they cannot."""
    if device.type != "cuda" or torch.version.hip:
        return f"accel has kernels for CPUs and NVIDIA GPUs, not for this {device.type} device"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if torch.cuda.get_device_capability(device) < MIN_CAPABILITY:
        return "the kernels need an Ampere GPU or a later one"
    return None


@contextmanager
def use_triton(**changes: Any) -> Iterator[None]:
    """Runs the whole process's operators in Triton, with these changes to each tuned `Config`.

    Tensors on the CPU need Triton's interpreter: set TRITON_INTERPRET=1 before it is imported.
    """
    global _changes
    before, _changes = _changes, changes
    try:
        yield
    finally:
        _changes = before


def config_changes() -> dict[str, Any]:
    return _changes or {}
