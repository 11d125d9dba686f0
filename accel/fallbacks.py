"""Announces kernels that are slower than a user would expect."""

import torch

from accel.errors import warn
from quant import native


def warn_if_slow(device: torch.device) -> None:
    if device.type != "cpu":
        warn(
            f"accel has no kernels for {device.type}; "
            "its PyTorch references are slower than plain transformers"
        )
    elif native.cpu_form() == native.REFERENCE:
        reason = native.missing_reason() or "they were asked for"
        warn(f"running on the slow PyTorch references: {reason}")
    elif native.cpu_form() == "portable":
        warn("running on the portable kernels, which are slower than the AVX2 ones")
