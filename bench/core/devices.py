"""The device that a benchmark runs on: choosing it, waiting for it, and describing it."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from typing import Any

import torch

from accel.errors import AccelError, first_line
from accel.runtime.devices import usable_device
from quant.kernels import backends

CPU = torch.device("cpu")


@contextmanager
def using(name: str | None) -> Iterator[torch.device]:
    """The device of `--device`. A GPU's memory running out becomes an error of one line."""
    if (kind := (name or "auto").partition(":")[0]) not in ("auto", "cpu", "cuda"):
        raise AccelError(f"--device takes cpu, cuda or a GPU such as cuda:1, not {name!r}")
    if kind == "cuda" and not torch.cuda.is_available():
        raise AccelError(f"--device {name} needs an NVIDIA GPU, and torch finds none")
    if (device := usable_device(name)).type == "cpu":
        yield CPU
        return
    # Graphs, events and Triton's launches go to the current device.
    with torch.cuda.device(device := usable_device(device)):
        try:
            yield device
        except torch.OutOfMemoryError as error:
            reason = first_line(error).partition(" GPU ")[0]
            raise AccelError(f"the measurement does not fit the GPU: {reason}") from error


def clock(device: torch.device) -> float:
    """The time in seconds, once the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def free_memory(device: torch.device) -> None:
    """A model refers to itself, so it would stay until Python next collects."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def describe(device: torch.device) -> dict[str, Any]:
    """What a GPU adds to the machine in a result."""
    if device.type != "cuda":
        return {}
    card = torch.cuda.get_device_properties(device)
    about = {
        "kernels": backends.backend_on(device),
        "gpu": f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB",
        "cuda": torch.version.cuda,
    }
    for package in ("triton", "flashinfer-python"):
        with suppress(metadata.PackageNotFoundError):
            about[package] = metadata.version(package)
    return about
