"""Plain rounding to nearest, the baseline for calibrated weights. It has the same kernels."""

import atexit
import shutil
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch

import accel
from accel.compression.weights.dense_checkpoint import DenseCheckpoint
from accel.io.checkpoint import Checkpoint
from accel.utils.progress import Progress, silent
from quant.grids import Grid, grouped
from quant.packed import PackedWeight


def rounded_copy(
    dense: Checkpoint, weights: str, device: torch.device, progress: Progress = silent
) -> Checkpoint:
    """`dense` in the format `weights`, without calibration. It lasts as long as this process."""
    atexit.register(shutil.rmtree, temporary := tempfile.mkdtemp(), ignore_errors=True)
    folder, plainly = Path(temporary) / "rounded", {"weights": weights, "calibration_tokens": 0}
    options: dict[str, Any] = plainly | {"kv": "exact", "device": device, "progress": progress}
    with warnings.catch_warnings():
        # Loading it warns too.
        warnings.filterwarnings("ignore", ".* ruins this model")
        return Checkpoint.find(accel.compress(dense.folder, folder, **options))


def round_plainly(model: Any, dense: Checkpoint) -> None:
    """Replaces a model's RRQ weights in place with round-to-nearest ones of the same width."""
    source = DenseCheckpoint(dense, packs_layers=True)
    for name in source.linears:
        packed = model.get_submodule(name).matrix
        fresh = plainly_rounded(source.matrix(name), packed.grid, packed.data.device, packed.dtype)
        packed.data.copy_(fresh.data)
        packed.scales.copy_(fresh.scales)


def plainly_rounded(
    dense: torch.Tensor, grid: Grid, device: torch.device, dtype: torch.dtype
) -> PackedWeight:
    """`dense` is `[outputs, inputs]`."""
    outputs, inputs = dense.shape
    return PackedWeight(grid, (outputs, inputs), partial(_rounded, dense, grid.bits), device, dtype)


def _rounded(dense: torch.Tensor, bits: int, rows: slice) -> tuple[torch.Tensor, torch.Tensor]:
    """The outermost levels lie on a group's smallest and largest value."""
    groups, levels = grouped(dense[rows]), 1 << bits
    low, high = groups.aminmax(dim=2, keepdim=True)
    step = (high - low) / (levels - 1)
    scales = torch.cat((low - step / 2, step * levels), 2).half()
    places = (groups - scales[..., :1]) / scales[..., 1:].float().clamp(min=1e-30) * levels
    return places.clamp(0, levels - 1).to(torch.uint8).flatten(1), scales
