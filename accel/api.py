"""The Python API."""

import inspect
import os
import textwrap
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeVar, Unpack

import torch

from accel.compression import pipeline
from accel.compression.export import pipeline as exporting
from accel.compression.stages import CompressOptions
from accel.config.export import ExportOptions
from accel.config.model import DeviceOptions, LoadOptions, hub_options
from accel.config.schema import add_keywords, options_of, validate
from accel.errors import AccelError
from accel.hf import loading
from accel.hf.cache_files import load_cache
from accel.hf.documents.composing import DocumentCache
from accel.hf.documents.memory import DocumentMemory
from accel.hf.generation import with_plain_generation
from accel.hf.model import new_cache, stats
from accel.hf.observed import ObservedTransformer
from accel.hf.stats import Stats
from accel.hf.trial import check_layers
from accel.io.checkpoint import Checkpoint
from accel.io.loaded import LoadedModel
from accel.resolve import locate
from accel.utils.progress import Progress, silent

__all__ = [
    "DocumentCache",
    "DocumentMemory",
    "Stats",
    "compress",
    "export",
    "load",
    "load_cache",
    "new_cache",
    "stats",
]

F = TypeVar("F", bound=Callable[..., Any])


def _documenting(group: Any) -> Callable[[F], F]:
    """Shows the options in `help()` and `inspect.signature`. Editors read them from `Unpack`."""

    def document(function: F) -> F:
        options = options_of(group).values()
        lines = [
            textwrap.fill(f"{o.name}: {o.help}", 92, subsequent_indent="    ") for o in options
        ]
        listed = textwrap.indent("\n".join(lines), "    ")
        function.__doc__ = f"{inspect.getdoc(function)}\n{listed}"
        return add_keywords(function, [(o.name, o.type | None, None) for o in options])

    return document


@_documenting(LoadOptions)
def load(source: str | Path | torch.nn.Module, **options: Unpack[LoadOptions]) -> Any:
    """Loads a transformers model that decodes on accel's kernels and cache.

    Options that are given override a bundle's, and "none" turns a bundle's method off.

    Args:
        source: a hub id, a checkpoint folder, a bundle, or a transformers model, which is
            converted in place and returned.
    """
    options = validate(LoadOptions, options)
    with _on_cpu(options):
        if isinstance(source, str | os.PathLike):
            return loading.load(
                *locate(source, options.get("base"), **hub_options(options)), options
            )
        if unused := options.keys() & {"adapter", "base", "revision", "subfolder"}:
            raise AccelError(f"{min(unused)} applies to files, not to a loaded model")
        loading.load(LoadedModel.of(source), None, options)
        return source


@_documenting(CompressOptions)
def compress(
    model: str | Path,
    output: str | Path,
    *,
    overwrite: bool = False,
    progress: Progress = silent,
    **options: Unpack[CompressOptions],
) -> Path:
    """Compresses a model's KV cache, head or weights, and writes a bundle that `load` opens.

    `kv` is "int4" unless something else is asked for, and `kv_transform` is "balanced". Without
    `data`, the model writes its own text to calibrate and train on.

    Args:
        model: a hub id or a checkpoint folder.
        output: the bundle's folder, which appears only once it is complete.
        overwrite: whether an existing bundle may be replaced.
        progress: called with a label, the steps done and the steps in all.
    """
    options = validate(CompressOptions, options)
    if not isinstance(model, str | os.PathLike):
        raise AccelError("compress reads a model's files; give its name, or save it first")

    def load_exact(checkpoint: Checkpoint) -> ObservedTransformer:
        loaded = loading.load_exact(checkpoint, options.get("device"), options.get("dtype"))
        return ObservedTransformer(with_plain_generation(loaded, checkpoint.tokenizer))

    def load_writer(checkpoint: Checkpoint) -> Any:
        fast: LoadOptions = {"kv": "int4", "activation_bits": 8, "device": options.get("device")}
        return with_plain_generation(loading.load(checkpoint, None, fast), checkpoint.tokenizer)

    # Some stages need gradients, whatever mode the caller is in.
    mode = torch.inference_mode(False) if torch.is_inference_mode_enabled() else torch.enable_grad()
    with _on_cpu(options), mode:
        loaders = (load_exact, load_writer, check_layers)
        return pipeline.compress(model, output, options, overwrite, *loaders, progress)


@_documenting(ExportOptions)
def export(
    source: str | Path,
    output: str | Path,
    *,
    overwrite: bool = False,
    progress: Progress = silent,
    **options: Unpack[ExportOptions],
) -> Path:
    """Writes integer or NVFP4 weights as compressed-tensors, which runs without accel.

    Args:
        source: a packed checkpoint's folder or hub id.
        output: the export's folder, which appears only once it is complete.
        overwrite: whether an earlier export may be replaced.
        progress: called with a label, the steps done and the steps in all.
    """
    options = validate(ExportOptions, options)
    if not isinstance(source, str | os.PathLike):
        raise AccelError("export reads a packed checkpoint's files; give its folder or hub id")
    with torch.device("cpu"):
        return exporting.export(source, output, options, overwrite, progress)


def _on_cpu(options: DeviceOptions) -> AbstractContextManager[Any]:
    """Files are read and fitted on the CPU. A default CUDA device is only where the model goes."""
    default = torch.get_default_device()
    if (
        default.type == "cuda"
        and options.get("device") in (None, "auto")
        and "device_map" not in options
    ):
        options["device"] = default
    return nullcontext() if default.type == "cpu" else torch.device("cpu")
