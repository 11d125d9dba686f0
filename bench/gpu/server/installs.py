"""Finds the SGLang that the servers run in. It uses the standard library alone."""

import importlib.util
import subprocess
import sys
from typing import NamedTuple

from bench.gpu.server.packing import ROOT

# Where `scripts/setup-sglang` installs it.
OWN_ENVIRONMENT = ROOT / ".venv-sglang/bin/python"


class Install(NamedTuple):
    """`is_full` says that it has SGLang's compiled kernels, and so needs no stand-ins."""

    python: str
    is_full: bool


def has_kernels(python: str) -> bool:
    found = "all(map(importlib.util.find_spec, ('sglang', 'sgl_kernel')))"
    command = [python, "-c", f"import importlib.util, sys; sys.exit(not {found})"]
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except OSError:
        return False


def full() -> Install | None:
    pythons = (sys.executable, str(OWN_ENVIRONMENT))
    return next((Install(python, True) for python in pythons if has_kernels(python)), None)


def without_kernels() -> Install | None:
    """The pack, which is on this Python's path by now, or else the install for a CPU."""
    if importlib.util.find_spec("sglang"):
        return Install(sys.executable, False)
    return Install(str(OWN_ENVIRONMENT), False) if OWN_ENVIRONMENT.exists() else None
