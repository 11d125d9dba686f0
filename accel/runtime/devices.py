"""Announces kernels that are slower than a user would expect."""

import torch

from accel.errors import warn
from quant import native
from quant.kernels import backends


def warn_if_slow(device: torch.device) -> None:
    backend = backends.backend_on(device)
    if backend == native.REFERENCE:
        missing = (
            native.missing_reason() if device.type == "cpu" else backends.missing_reason(device)
        )
        missing = backends.broken_reason(device) or missing
        warn(f"running on the slow PyTorch references: {missing or 'they were asked for'}")
    elif backend == "portable":
        warn("running on the portable kernels, which are slower than the AVX2 ones")
