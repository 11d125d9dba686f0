"""Picks the device, and warns of slow kernel back ends."""

import torch

from accel.errors import AccelError, first_line, warn
from quant import native
from quant.kernels import backends


def warn_if_slow(device: torch.device) -> None:
    backend = backends.backend_on(device)
    if backend == native.REFERENCE:
        is_cpu = device.type == "cpu"
        missing = native.missing_reason() if is_cpu else backends.missing_reason(device)
        missing = backends.broken_reason(device) or missing
        warn(f"running on the slow PyTorch references: {missing or 'they were asked for'}")
    elif backend == "portable":
        warn("running on the portable kernels, which are slower than the AVX2 ones")


def usable_device(device: str | torch.device | None) -> torch.device:
    if device is None or device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        (probe := torch.zeros(1, device=device)).item()
        return probe.device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise AccelError(f"cannot use the device '{device}': {first_line(error)[:200]}") from error
