"""Sets up the process group under torchrun, and passes values between its ranks."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from accel.errors import explained
from accel.utils import loopback
from drafters.train.loop import from_first_rank

T = TypeVar("T")


@contextmanager
def joined(
    device: Any, work: Path, timeout: timedelta | None = None
) -> Iterator[tuple[int, int, Any]]:
    """Yield this process's rank, the world size and its device. `timeout` bounds each wait."""
    if dist.is_initialized():
        # The caller's own group, with the device that it has set.
        yield *rank_and_count(), device
        with _exchanging():
            dist.barrier()
        return
    if (ranks := int(os.environ.get("WORLD_SIZE", "1"))) == 1:
        yield 0, 1, device
        return
    if str(device or "auto") in ("auto", "cuda") and torch.cuda.is_available():
        torch.cuda.set_device(device := f"cuda:{os.environ['LOCAL_RANK']}")
    rank, init_method = int(os.environ["RANK"]), "env://"
    if os.environ.get("LOCAL_WORLD_SIZE") == str(ranks):
        # Stay off the network on one machine. Torch's TCP store always listens on it.
        for name, value in loopback.environment(loopback.LOOPBACK).items():
            os.environ.setdefault(name, value)
        work.parent.mkdir(parents=True, exist_ok=True)
        launch = f"{os.getppid()}-{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        init_method = f"file://{work.with_name(f'.{work.name}.{launch}')}"
    backend = "nccl" if str(device).startswith("cuda") else "gloo"
    dist.init_process_group(backend, init_method, timeout, world_size=ranks, rank=rank)
    try:
        yield rank, ranks, device
        # No rank closes its connections while another may still use them.
        with _exchanging():
            dist.barrier()
    finally:
        dist.destroy_process_group()


def rank_and_count() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def shared(value: T) -> T:
    """The first rank's value."""
    with _exchanging():
        return from_first_rank(value)


def sum_in_place(tensors: Iterable[torch.Tensor]) -> None:
    """Over all ranks, which must each give the same shapes in the same order."""
    if dist.is_initialized():
        with _exchanging():
            for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
                work.wait()


def summed(value: float, device: torch.device) -> float:
    sum_in_place([total := torch.tensor(float(value), device=device)])
    return float(total)


def _exchanging() -> AbstractContextManager[None]:
    return explained("lost touch with another process of this run", RuntimeError)
