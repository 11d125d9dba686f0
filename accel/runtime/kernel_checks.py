"""Checks a model's GPU kernels once per process, and falls back to PyTorch if one is wrong.

accel picks a GPU by default and compiles its kernels at run time, so they may be untested on it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from accel.errors import first_line, warn
from kvcache import checks
from kvcache.layer import LayerSpec
from kvcache.sparse.index import Scan
from quant.kernels import backends
from quant.kernels.check import grouped_error, product_error
from quant.kernels.operand import Operand
from quant.packed import PackedWeight

# Allows for 8-bit queries and for codes that round the other way. A broken kernel gives about 1.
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
    """Checks the matrix itself, since the kernel's tile depends on its shape."""
    matrix, dtype = weight.operand, weight.compute_dtype
    case = (_kind_of(matrix), dtype)
    _check("packed product", matrix.data.device, lambda *_: product_error(matrix, dtype), *case)


def check_experts(stack: Operand, experts: int, dtype: torch.dtype) -> None:
    """`dtype` is that of the activations."""
    case = (_kind_of(stack), experts, dtype)
    _check("experts", stack.data.device, lambda *_: grouped_error(stack, experts, dtype), *case)


def _kind_of(matrix: Operand) -> tuple[Any, ...]:
    """What the compiled kernel depends on. The unit's value is only an argument."""
    grid = (matrix.bits, matrix.group, matrix.unit is None, matrix.kind, matrix.rotation is None)
    return matrix.outputs, matrix.inputs, matrix.data.stride(), grid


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
