"""Loads the native library and picks the CPU operators' back end."""

import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

ABI_VERSION = 15
REFERENCE = "reference"
# Slowest first, in the order of `Backend` in csrc/cpu/api.h.
NATIVE_BACKENDS = ("portable", "avx2", "avx512")
BACKEND_IDS = {name: index for index, name in enumerate(NATIVE_BACKENDS)}

_forced_backend: str | None = None

# MKL sets up its vector functions at their first call. If threads race there, one may compute its
# share to only four digits, and the first such call often builds a RoPE table that is cached.
torch.zeros(1, device="cpu").cos()


class Span(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("bytes", ctypes.c_int64))


ABSENT = Span()


def span(tensor: torch.Tensor | None, dtype: torch.dtype = torch.float32) -> Span:
    """The address and size of a tensor, which the caller must keep alive."""
    if tensor is None:
        return ABSENT
    if tensor.dtype is not dtype or not tensor.is_cpu or not tensor.is_contiguous():
        raise ValueError(
            f"a native kernel needs a contiguous {dtype} tensor on the CPU, not one of "
            f"{tensor.dtype} on {tensor.device} with strides {tensor.stride()}"
        )
    return Span(tensor.data_ptr(), tensor.nbytes)


def span_of(buffer: "ctypes.Array[Any] | np.ndarray") -> Span:
    """As `span`, for a C array or a contiguous NumPy one."""
    if isinstance(buffer, np.ndarray):
        if not buffer.flags.c_contiguous:
            raise ValueError("a native kernel needs a contiguous array")
        return Span(buffer.__array_interface__["data"][0], buffer.nbytes)
    return Span(ctypes.addressof(buffer), ctypes.sizeof(buffer))


class HasDescriptor:
    """An object that caches a C view of its tensors as `descriptor`. A copy builds its own."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "descriptor"}


@functools.cache
def _load() -> ctypes.CDLL | str:
    """The library, or the reason that there is none."""
    path = Path(os.environ.get("ACCEL_LIBRARY") or Path(__file__).with_name("libaccel.so"))
    if not path.exists():
        return "the native library was not built; reinstall accel-llm with GCC or Clang present"
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        return f"the native library does not load: {error}"
    if library.accel_abi_version() != ABI_VERSION:
        return f"{path} was built for another version of accel; reinstall accel-llm"
    try:
        # A lookup through the extension module also searches the libraries that it links.
        host = ctypes.CDLL(torch._C.__file__)
        library.accel_use_threads(host.torch_parallel_for, host.torch_get_num_threads)
    except (OSError, AttributeError) as error:
        return f"this torch does not expose its thread pool: {error}"
    return library


def missing_reason() -> str | None:
    """Why the native library cannot be used, if it cannot."""
    library = _load()
    return library if isinstance(library, str) else None


@functools.cache
def available_backends() -> tuple[str, ...]:
    """The back ends that run on this CPU, slowest first."""
    library = _load()
    if isinstance(library, str):
        return (REFERENCE,)
    supports = library.accel_supports
    return (REFERENCE, *(name for name, i in BACKEND_IDS.items() if supports(ctypes.c_int64(i))))


def _checked(backend: str) -> str:
    if backend not in available_backends():
        choices = ", ".join(available_backends())
        raise ValueError(f"the '{backend}' kernels do not run here; choose from {choices}")
    return backend


@functools.cache
def _named_backend() -> str | None:
    return os.environ.get("ACCEL_KERNELS")


@functools.cache
def _default_backend() -> str:
    return _checked(_named_backend() or available_backends()[-1])


def cpu_backend() -> str:
    """The fastest back end, unless `use_backend` or ACCEL_KERNELS names another."""
    return _forced_backend or _default_backend()


def wants_reference() -> bool:
    """Whether the reference back end was requested. It then applies to every device."""
    return (_forced_backend or _named_backend()) == REFERENCE


def backend_for(tensor: torch.Tensor) -> str:
    """The back end that operators use on this tensor's device."""
    return cpu_backend() if tensor.is_cpu else REFERENCE


@contextmanager
def use_backend(backend: str) -> Iterator[None]:
    """Runs the CPU operators of the whole process in this back end."""
    global _forced_backend
    before, _forced_backend = _forced_backend, _checked(backend)
    try:
        yield
    finally:
        _forced_backend = before


def function(name: str, *argument_types: Any) -> Callable[..., None]:
    """Binds a function of the C interface on first use. Its errors are raised as ValueError."""
    bound: Any = None

    def call(*arguments: Any) -> None:
        nonlocal bound
        if bound is None:
            library = _load()
            if isinstance(library, str):
                raise RuntimeError(library)
            bound = ctypes.CFUNCTYPE(ctypes.c_char_p, *argument_types)((name, library))
        if message := bound(*arguments):
            raise ValueError(f"{name}: {message.decode()}")

    return call
