"""Installs the pretended GPU, and keeps its accounts."""

import ctypes
import functools
import hashlib
import importlib.util
import os
import subprocess
import sys
import tempfile
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import SkipTest, mock

import torch
from filelock import FileLock
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from accel.hf import third_party_weights
from accel.runtime import kernel_checks
from quant.kernels import backends
from quant.kernels.gpu.launch import Launch
from tests.card import graphs, interpreter
from tests.card.tensors import Dispatch, Forbidden, OnCard, local

KINDS = ("syncs", "uploads", "downloads", "operators", "launches", "captures", "replays")
MEMORY = 80 << 30
PACKAGES = ("accel.", "drafters.", "kvcache.", "quant.")


def counts_of(events):
    """The names of each kind of event, in order."""
    return SimpleNamespace(**{kind: [n for k, n in events if k == kind] for kind in KINDS})


class Card:
    """
    Args:
        processors: few by default, since the interpreter runs programs one by one.
        checks_kernels: whether a load checks its kernels, which is slow in the interpreter.
    """

    def __init__(self, has_values=True, capability=(9, 0), processors=2, checks_kernels=False):
        self.has_values, self.workspace = has_values, None
        self.events, self.graphs, self.capture, self.completed = [], [], None, 0
        self._capability, self._processors = capability, processors
        self._checks_kernels, self._is_strict = checks_kernels, False

    def note(self, kind, name):
        if kind in ("syncs", "uploads", "downloads") and (self._is_strict or self.capture):
            raise Forbidden(f"a step {kind.removesuffix('s')}s: {name}")
        self.completed = len(self.events) if kind == "syncs" else self.completed
        self.events.append((kind, name))

    @contextmanager
    def counting(self):
        """Yields `counts_of` the block's events, filled in at its end."""
        first, counts = len(self.events), SimpleNamespace()
        yield counts
        vars(counts).update(vars(counts_of(self.events[first:])))

    @contextmanager
    def strictly(self):
        with mock.patch.object(self, "_is_strict", True):
            yield

    def __enter__(self):
        if torch.version.cuda or torch.version.hip:
            raise SkipTest("only torch's CPU build can pretend to have a GPU")
        if not importlib.util.find_spec("triton"):
            raise SkipTest("Triton is not installed")
        interpreter.hurry()
        self._stack = stack = ExitStack()
        for switch in (
            _guard().pretend,
            torch._C._set_only_lift_cpu_tensors,
            torch.__future__.set_swap_module_params_on_conversion,
        ):
            switch(True)
            stack.callback(switch, False)
        mode = Dispatch(self)
        for context in (
            mock.patch.multiple(torch.cuda, **self._cuda()),
            mock.patch.object(torch.backends.cuda, "is_flash_attention_available", lambda: True),
            mock.patch.object(torch._C, "_cuda_clearCublasWorkspaces", self._clear, create=True),
            mock.patch.object(torch, "Event", graphs.Event),
            mock.patch.object(Launch, "run", lambda x: self.launch(*x[:3], x.all_options)),
            mock.patch.object(Dispatch, "current", mode),
            mock.patch.object(backends, "_broken", {}),
            mock.patch.object(kernel_checks, "_passed", set()),
            nullcontext() if self._checks_kernels else mock.patch.object(kernel_checks, "_check"),
            mock.patch.object(third_party_weights, "type", _type_on_a_gpu, create=True),
            # Transformers' loading threads would not have the mode.
            mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
            torch.autograd.set_multithreading_enabled(False),
            torch.compiler.set_stance("force_eager"),
            mode,
        ):
            stack.enter_context(context)
        stack.callback(_forget_devices)
        _forget_devices()
        return self

    def __exit__(self, *error):
        self._stack.close()

    def _clear(self):
        self.workspace = None

    def launch(self, kernel, grid, arguments, options):
        tensors = [x for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)]
        if not all(isinstance(x, OnCard) for x in tensors):
            raise Forbidden(f"{kernel.__name__} got a tensor on the host")
        if not (callable(grid) or all(grid)):
            return
        self.note("launches", kernel.__name__)

        def run(*arguments, **options):
            # The interpreter computes masked elements too, in NumPy.
            with warnings.catch_warnings(action="ignore"):
                kernel[grid](*arguments, **options)

        with _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
            if self.has_values:
                run(*local(arguments), **local(options))
            if self.capture:
                self.capture.add(run, arguments, options)

    def _cuda(self):
        def giving(value):
            return lambda *unused, **more: value

        major, minor = self._capability
        name, stream = "Pretended GPU", graphs.Stream()
        properties = SimpleNamespace(name=name, major=major, minor=minor, total_memory=MEMORY)
        properties.multi_processor_count, properties.L2_cache_size = self._processors, 50 << 20
        properties.memory_clock_rate, properties.memory_bus_width = 2619000, 5120
        values = {
            **dict.fromkeys(("_lazy_init", "set_device", "empty_cache")),
            **dict.fromkeys(("reset_peak_memory_stats", "graph_pool_handle")),
            **dict.fromkeys(("memory_allocated", "memory_reserved", "current_device"), 0),
            **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), 0),
            **dict.fromkeys(("device", "device_of", "stream"), nullcontext()),
            **dict.fromkeys(("is_available", "is_bf16_supported"), True),
            "device_count": 1,
            "get_device_name": name,
            "get_device_capability": self._capability,
            "get_device_properties": properties,
            "mem_get_info": (MEMORY, MEMORY),
            "current_stream": stream,
        }
        return {key: giving(value) for key, value in values.items()} | {
            "is_current_stream_capturing": lambda: self.capture is not None,
            "get_rng_state": lambda device=None: torch.get_rng_state(),
            "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
            "synchronize": graphs.synchronize,
            "CUDAGraph": graphs.Graph,
            "graph": graphs.capturing,
            "Stream": graphs.Stream,
            "Event": graphs.Event,
        }


def _type_on_a_gpu(x):
    """A parameter of a tensor subclass would count as another tool's quantized weight."""
    return (
        torch.nn.Parameter if type(x) is OnCard and isinstance(x, torch.nn.Parameter) else type(x)
    )


def _forget_devices():
    """Our modules cache what they know of a device, and tensors on it."""
    ours = (m for name, m in list(sys.modules.items()) if name.startswith(PACKAGES))
    for module in ours:
        for value in vars(module).values():
            if type(value) is type(_guard) and "device" in getattr(value, "__annotations__", ()):
                value.cache_clear()


@functools.cache
def _guard():
    source, home = Path(__file__).with_name("guard.cpp"), Path(torch.__file__).parent
    digest = hashlib.sha256(source.read_bytes() + f"{home}{torch.__version__}".encode()).hexdigest()
    built = Path(tempfile.gettempdir(), f"accel-card-{os.getuid()}-{digest[:16]}.so")
    with FileLock(f"{built}.lock"):
        if not built.exists():
            links = [f"-L{home}/lib", "-lc10", "-ltorch_cpu", "-o", built]
            flags = ["-std=c++20", "-shared", "-fPIC", f"-I{home}/include"]
            subprocess.run(["c++", *flags, source, *links], check=True)
    return ctypes.CDLL(str(built))
