"""Announces kernels that are slower than a user would expect."""

import torch

from accel.errors import warn
from quant import native
from quant.kernels import forms


def warn_if_slow(device: torch.device) -> None:
    form = forms.form_on(device)
    if form == native.REFERENCE:
        missing = native.missing_reason() if device.type == "cpu" else forms.missing_reason(device)
        missing = forms.broken_reason(device) or missing
        warn(f"running on the slow PyTorch references: {missing or 'they were asked for'}")
    elif form == "portable":
        warn("running on the portable kernels, which are slower than the AVX2 ones")
