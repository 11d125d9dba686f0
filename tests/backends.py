"""The back ends on which a test can run an operator. Without a GPU, Triton's are interpreted."""

import importlib.util
import warnings
from contextlib import contextmanager

import pytest
import torch

from quant import native
from quant.kernels import backends
from tests.card import interpreter

HAS_GPU = torch.cuda.is_available()

# As tuned, and with each route forced.
TRITON = "triton"
TRITON_ROUTES = ("triton-int8", "triton-float")
FAST_BACKENDS = (*native.NATIVE_BACKENDS, *TRITON_ROUTES)


needs_triton = pytest.mark.skipif(
    importlib.util.find_spec("triton") is None, reason="Triton is not installed"
)


def is_triton(name):
    return name.startswith(TRITON)


@contextmanager
def running_in(name):
    if not is_triton(name):
        if name not in native.available_backends():
            pytest.skip(native.missing_reason() or f"this CPU cannot run the {name} kernels")
        with native.use_backend(name):
            yield
        return
    pytest.importorskip("triton")
    if not HAS_GPU:
        interpreter.hurry()
    changes = {} if name == TRITON else {"route": name.removeprefix("triton-")}
    with (
        backends.use_triton(**changes),
        torch.device("cuda" if HAS_GPU else "cpu"),
        warnings.catch_warnings(),
    ):
        # The interpreter computes masked elements too, in NumPy.
        warnings.simplefilter("ignore", RuntimeWarning)
        yield
