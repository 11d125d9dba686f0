"""Checks the GPU kernels that a model will use, once in a process, and falls back if one is wrong.

A GPU is chosen without being asked for, and its kernels are compiled for it on the spot.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from accel.errors import first_line, warn
from kvcache import checks
from kvcache.layer import LayerSpec
from kvcache.sparse.index import Scan
from quant.grids import Grid
from quant.kernels import backends
from quant.kernels.check import product_error, seeded_normal
from quant.packed import PackedWeight

# Queries are rounded to 8 bits, and a last bit may tip a stored code over. A fault gives about 1.
TOLERANCE = 0.15

_passed: set[tuple[Any, ...]] = set()


def check_pages(
    specs: Sequence[LayerSpec],
    group: int,
    dtype: torch.dtype,
    device: torch.device,
    evicts: bool = False,
    scan: Scan | None = None,
) -> None:
    """`group` is the query heads for each KV head, and `dtype` that of the activations."""
    for spec in specs:
        small = checks.small_spec(spec)
        _check("attention", device, checks.attention_error, small, group, dtype)
        if evicts and not spec.window:
            _check("eviction", device, checks.eviction_error, small)
        if scan and not spec.window and (scan.memory.is_pinned or device.type == "cpu"):
            _check("scan", device, checks.scan_error, small, group, scan.bits)


def check_weight(weight: PackedWeight) -> None:
    # Each matrix has a unit of its own, which is only an argument of the kernel.
    grid = weight.grid._replace(unit=weight.grid.unit and 0.01)
    _check("packed product", weight.data.device, _product_error, grid, weight.compute_dtype)


def _product_error(grid: Grid, dtype: torch.dtype, device: torch.device) -> float:
    # So many inputs are split among programs.
    shape, normal = (128, 2048), seeded_normal(device)
    codes = (normal(*shape) * 1000).long().remainder(1 << grid.bits).byte()
    groups = (shape[0], shape[1] // grid.group)
    scales = (normal(*groups, 2) / 10).half()
    if grid.unit is not None:
        scales = (normal(*groups, 1) * 1000).long().remainder(64).byte()
    weight = PackedWeight(grid, shape, lambda rows: (codes[rows], scales[rows]), device, dtype)
    return product_error(weight, dtype)


def _check(name: str, device: torch.device, error_of: Callable[..., float], *case: Any) -> None:
    key = (name, device, repr(case))
    if backends.backend_on(device) != backends.TRITON or key in _passed:
        return
    try:
        with torch.no_grad():
            error = error_of(*case, device)
        fault = None if error < TOLERANCE else f"differs from its reference by {error:.2g}"
    except Exception as failure:  # the compiler's and the driver's errors have no common base
        fault = f"fails: {first_line(failure)}"
    if fault:
        backends.mark_broken(device, reason := f"the {name} kernel on {device} {fault}")
        warn(f"running on the slow PyTorch references: {reason}")
    else:
        _passed.add(key)
