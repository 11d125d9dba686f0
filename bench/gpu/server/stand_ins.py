"""Lets SGLang run on CUDA without `sgl_kernel`, which is large and built for one torch alone.

`install` has to run before SGLang is imported. It imports neither torch nor Triton.
"""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import wrapt

PACKAGE = "sgl_kernel"


def install(may_compile: bool = True) -> None:
    """With `may_compile`, SGLang builds any of its JIT kernels that has no stand-in, by nvcc."""
    os.environ["SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK"] = "1"
    sys.meta_path.insert(0, _Finder())

    def replace_loader(module: Any) -> None:
        module.load_jit = functools.partial(_load_jit, module.load_jit if may_compile else None)

    wrapt.register_post_import_hook(replace_loader, "sglang.kernels.jit.utils.compile.loader")
    wrapt.register_post_import_hook(_without_cute, "sglang.srt.layers.dual_gemm")


def _without_cute(module: Any) -> None:
    """SGLang fuses a small batch's gate and up projections in a kernel that needs CUTLASS."""
    module.DualGemm._select_mode = lambda *args: None


def _ours(name: str, *first: Any, **fixed: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        kernels = importlib.import_module(f"{__package__}.kernels")
        return getattr(kernels, name)(*first, *args, **kwargs, **fixed)

    return call


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "is_arch_support_pdl": lambda: False,
    **{name: _ours(name) for name in ("rmsnorm", "fused_add_rmsnorm", "weak_ref_tensor")},
    **{f"gemma_{name}": _ours(name, offset=1) for name in ("rmsnorm", "fused_add_rmsnorm")},
    **{f"{x}_and_mul": _ours("run_activation", kind=x) for x in ("silu", "gelu", "gelu_tanh")},
}
# By the JIT module's name: its functions, given its template arguments.
JIT_MODULES: dict[str, Callable[..., dict[str, Callable[..., Any]]]] = {
    "activation": lambda *_: {"run_activation": _ours("run_activation")},
    "clamp_position": lambda *_: {"clamp_position": lambda out, n: out.copy_((n - 1).clamp(min=0))},
    "fused_rope": lambda neox, *_: {"run_rope": _ours("run_rope", neox == "true")},
    "kvcache": lambda *_: {"store_cache": _ours("store_cache")},
    "qknorm": lambda *_: {"qknorm": _ours("qknorm")},
    "rotary_embedding": lambda: {"rotary_embedding": _ours("rotary_embedding")},
    "sampling_argmax": lambda *_: {"argmax": lambda logits, out, _: out.copy_(logits.argmax(1))},
}


def _load_jit(compiler: Callable[..., Any] | None, name: str, *args: str, **options: Any) -> Any:
    if name in JIT_MODULES:
        return SimpleNamespace(**JIT_MODULES[name](*args))
    return (compiler or _refusing(f"the JIT module {name}"))(name, *args, **options)


def _refusing(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"SGLang needs {name}, which has no stand-in in {__name__}")

    return refuse


class _Module(ModuleType):
    """Every name can be imported. One without a stand-in fails when it is called."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return FUNCTIONS.get(name) or _refusing(f"{self.__name__}.{name}")


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # SGLang has its own stand-in for `scalar_type`.
        is_ours = name.partition(".")[0] == PACKAGE and name != f"{PACKAGE}.scalar_type"
        return ModuleSpec(name, self, is_package=True) if is_ours else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass
