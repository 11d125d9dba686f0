"""Runs llama.cpp's quantizer in a process of its own, since a call cannot be interrupted.

That process runs this file, which therefore imports neither accel nor torch.
"""

import ctypes
import json
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any


class QuantizerError(RuntimeError):
    pass


def quantize(
    source: Path,
    target: Path,
    file_type: int,
    importance: Path | None,
    threads: int,
    progress: Callable[[int, int], None],
) -> None:
    """`importance` is a safetensors file with `[inputs]` under each matrix's name in `source`."""
    _run(source, target, progress, ftype=file_type, nthread=threads, importance=importance)


def drop_layers(source: Path, target: Path, layers: Sequence[int]) -> None:
    _run(source, target, lambda done, total: None, only_copy=True, dropped=list(layers))


def _run(source: Path, target: Path, progress: Callable[[int, int], None], **job: Any) -> None:
    command = [sys.executable, "-P", __file__, source, target, json.dumps(job, default=str)]
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    lines = [""]
    with subprocess.Popen(list(map(str, command)), errors="replace", **pipes) as process:
        try:
            for line in process.stdout or ():
                lines.append(line.strip())
                if step := re.match(r"\[ *(\d+)/ *(\d+)\]", line):
                    progress(int(step[1]), int(step[2]))
            process.wait()
        finally:
            process.kill()
    if process.returncode:
        causes = [line for line in lines if re.search("failed|Error|GGML_ASSERT", line)]
        raise QuantizerError(causes[-1] if causes else f"it ended with {process.returncode}")


def _main(source: str, target: str, job: dict[str, Any]) -> int:
    import llama_cpp
    from safetensors.numpy import load_file

    settings = llama_cpp.llama_model_quantize_default_params()
    if path := job.pop("importance", None):
        matrices, entry = load_file(path), llama_cpp.llama_model_imatrix_data
        floats = ctypes.POINTER(ctypes.c_float)
        entries = [entry(k.encode(), x.ctypes.data_as(floats), x.size) for k, x in matrices.items()]
        # An empty entry ends the list.
        settings.imatrix = (entry * (len(entries) + 1))(*entries)
    if dropped := job.pop("dropped", None):
        settings.prune_layers = (ctypes.c_int32 * (len(dropped) + 1))(*dropped, -1)
    for name, value in job.items():
        setattr(settings, name, value)
    llama_cpp.llama_backend_init()
    paths = (bytes(Path(source)), bytes(Path(target)))
    return int(llama_cpp.llama_model_quantize(*paths, ctypes.byref(settings)))


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1], sys.argv[2], json.loads(sys.argv[3])))
