"""Runs before the check: packs or unpacks SGLang, and names the packages that are missing.

It uses the standard library alone, since the pack holds packages that the check imports.
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence

from bench.gpu.server import installs, packing

NEEDED = "torch triton transformers typer rich pydantic filelock pytest hypothesis"
# The Python that a pack is for, when it is made on a machine without a GPU.
USUAL_PYTHON = "3.12"


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, prog="gpu-check")
    parser.add_argument("--part", action="append", default=[])
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--help", "-h", action="store_true")
    given, _ = parser.parse_known_args(arguments)
    is_full = installs.has_kernels(sys.executable)
    if given.part == ["server"] and not (given.rehearse or given.help or _has_gpu()):
        _pack(os.environ.get("ACCEL_PACK_PYTHON") or USUAL_PYTHON)
        _say(
            "There is no GPU here. Copy the checkout, with that folder, to a machine that has one."
        )
        return
    if "server" in given.part and not (given.rehearse or given.help or installs.full()):
        _pack(packing.OWN_PYTHON)
    if not is_full and packing.is_current(folder := packing.folder_for()):
        sys.path.append(site := str(packing.unpacked(folder)))
        os.environ["PYTHONPATH"] = os.pathsep.join((os.environ["PYTHONPATH"], site))
    if missing := [name for name in NEEDED.split() if not importlib.util.find_spec(name)]:
        sys.exit(f"gpu-check: error: {sys.executable} lacks {', '.join(missing)}")
    if not sys.stdout.isatty():
        # A log would get 80 columns, too few for the tables.
        os.environ.setdefault("COLUMNS", "160")
    os.execv(sys.executable, [sys.executable, "-m", "bench.gpu", *arguments])


def _pack(python: str) -> None:
    if not packing.is_current(packing.folder_for(python)):
        _say(f"Packing SGLang for Python {python} ...")
    folder = packing.pack(python)
    _say(f"{folder} has SGLang and its wheels, in {packing.size_of(folder) / 1e6:.1f} MB.")


def _has_gpu() -> bool:
    if not (tool := shutil.which("nvidia-smi")):
        return False
    return b"GPU" in subprocess.run([tool, "-L"], capture_output=True).stdout


def _say(message: str) -> None:
    sys.stderr.write(f"{message}\n")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (packing.PackError, OSError) as error:
        sys.exit(f"gpu-check: error: {error}")
