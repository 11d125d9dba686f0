"""Times a device's work without waiting for it."""

import time
from typing import Any, Protocol

import torch


class Instant(Protocol):
    """The difference of two is in seconds. It waits until the device has reached the later one."""

    def __sub__(self, earlier: Any, /) -> float: ...


def now(device: torch.device) -> Instant:
    """The moment at which the device ends the work that it has been given."""
    return _Event(device) if device.type == "cuda" else time.perf_counter()


class _Event:
    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.Event(enable_timing=True)
        self._event.record(torch.cuda.current_stream(device))

    def __sub__(self, earlier: "_Event") -> float:
        self._event.synchronize()
        return float(earlier._event.elapsed_time(self._event)) / 1e3
