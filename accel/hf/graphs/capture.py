"""Captures a function in a CUDA graph, and finds out beforehand whether that can work."""

import functools
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

T = TypeVar("T")
aten = torch.ops.aten
_READING = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default)
# Torch allows one capture at a time in a process.
_capturing = threading.Lock()
# Other threads may use the GPU meanwhile.
_MODE = "thread_local"


class UncapturableError(Exception):
    pass


class RefusingTheHost(TorchDispatchMode):
    """Fails at an operator that involves the host.

    In a capture, a read would fail without naming its cause, and a copy from pinned memory would
    pass and then replay from an address that is no longer valid.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if fault := _fault_of(func, args, kwargs := kwargs or {}):
            raise UncapturableError(f"its forward {fault} ({func.overloadpacket.__name__})")
        return func(*args, **kwargs)


def _fault_of(func: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    is_copy = func in (aten.copy_.default, aten._to_copy.default)
    kinds = {x.device.type for x in tensors if x.ndim or is_copy or x.is_cuda}
    kinds |= {kwargs["device"].type} if is_copy and kwargs.get("device") else set()
    if "cuda" not in kinds:
        return None
    # `torch.tensor` shows only its result.
    if "cpu" in kinds or func is aten.lift_fresh.default:
        return "copies between the host and the GPU"
    if func in _INDEXING:
        masks = [x for x in args[1] if x is not None and x.dtype is torch.bool]
        # Setting what one mask picks to a number is a plain fill.
        reads = len(masks) > int(func is not aten.index.Tensor and args[2].is_cpu)
    else:
        reads = any(tag in func.tags for tag in _READING) and not kwargs.get("output_size")
    return "reads a value from the GPU" if reads else None


def captured(
    run: Callable[[], T], pool: Any = None, is_guest: bool = False
) -> tuple[torch.cuda.CUDAGraph, T]:
    """The graph on the current device, and the tensors that each replay fills.

    `run` must have run before, to compile. `pool` is that of a graph which is still alive.
    A guest shares the process with another program's graphs, which read cuBLAS's workspaces.
    """
    if is_guest:
        _warm_up(run)
    graph = torch.cuda.CUDAGraph()
    try:
        return graph, _capture(graph, run, pool, is_guest)
    except RuntimeError:
        # A capture that broke off leaves the random generator unusable until one ends well.
        with suppress(RuntimeError):
            _capture(torch.cuda.CUDAGraph(), lambda: torch.zeros(1, device="cuda"), None, is_guest)
        raise


def _capture(graph: torch.cuda.CUDAGraph, run: Callable[[], T], pool: Any, is_guest: bool) -> T:
    # `torch.cuda.graph` does not restore the stream if the capture fails.
    restoring = torch.cuda.stream(torch.cuda.current_stream())
    capturing = torch.cuda.graph(graph, pool, _stream_on(torch.cuda.current_device()), _MODE)
    workspace = nullcontext() if is_guest else _own_workspace()
    with _capturing, _no_collection(), workspace, restoring, capturing:
        return run()


def _warm_up(run: Callable[[], object]) -> None:
    """Gives the capturing stream a cuBLAS workspace outside any graph's pool."""
    stream = _stream_on(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    torch.cuda.current_stream().wait_stream(stream)


@functools.cache
def _stream_on(device: int) -> torch.cuda.Stream:
    """A pool's free memory serves only the stream that it was first used on."""
    return torch.cuda.Stream(device)


@contextmanager
def _own_workspace() -> Iterator[None]:
    """Makes cuBLAS take its workspace from this graph's pool, as `torch.compile` does.

    Torch keeps one for each stream, which may lie in a pool that is freed before this graph is.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an old model's graphs is among the calls that a capture forbids."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
