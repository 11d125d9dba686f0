"""The optional `llama-cpp-python`."""

import logging
from typing import Any

import torch

from accel.errors import AccelError

_TYPE_PREFIX = "LLAMA_FTYPE_MOSTLY_"


def api() -> Any:
    try:
        import gguf  # noqa: F401
        import llama_cpp
    except ImportError as error:
        raise AccelError(f"--llama-cpp needs accel-llm's llama-cpp extra: {error}") from error
    # Even its quietest usual level notes, at every load, that the file has no tokenizer.
    llama_cpp._logger.logger.setLevel(logging.CRITICAL)
    llama_cpp.llama_backend_init()
    has_avx = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if has_avx and b"AVX2 = 1" not in llama_cpp.llama_print_system_info():
        raise AccelError(
            "this llama.cpp was built without AVX2 and is no fair peer; build it from source"
        )
    if not hasattr(llama_cpp, "llama_model_imatrix_data"):
        raise AccelError(f"llama-cpp-python {llama_cpp.__version__} is too old; upgrade it")
    return llama_cpp


def file_types() -> dict[str, int]:
    """The types that its quantizer writes, by the names that `llama-quantize` takes."""
    known = vars(api()).items()
    return {k.removeprefix(_TYPE_PREFIX): v for k, v in known if k.startswith(_TYPE_PREFIX)}


def description() -> str:
    """Its version, and the widest instructions that it was built for."""
    built = api().llama_print_system_info().decode()
    names = ("AMX_INT8", "AVX512_VNNI", "AVX512", "AVX_VNNI", "AVX2", "DOTPROD", "NEON")
    return ", ".join([api().__version__, *[n for n in names if f" {n} = 1" in built][:1]])
