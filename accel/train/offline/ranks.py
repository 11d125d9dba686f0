"""Joins the processes that torchrun has started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from accel.utils import loopback


@contextmanager
def joined(device: str | None, work: Path) -> Iterator[tuple[int, int, str | None]]:
    """This process's rank, how many there are, and its device."""
    if (ranks := int(os.environ.get("WORLD_SIZE", "1"))) == 1:
        yield 0, 1, device
        return
    if device in (None, "auto", "cuda") and torch.cuda.is_available():
        torch.cuda.set_device(device := f"cuda:{os.environ['LOCAL_RANK']}")
    rank, meeting = int(os.environ["RANK"]), "env://"
    if os.environ.get("LOCAL_WORLD_SIZE") == str(ranks):
        # On one machine nothing need be on the network, and torch's TCP store always is.
        for name, value in loopback.environment(loopback.LOOPBACK).items():
            os.environ.setdefault(name, value)
        work.parent.mkdir(parents=True, exist_ok=True)
        launch = f"{os.getppid()}-{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        meeting = f"file://{work.with_name(f'.{work.name}.{launch}')}"
    backend = "nccl" if str(device).startswith("cuda") else "gloo"
    dist.init_process_group(backend, meeting, world_size=ranks, rank=rank)
    try:
        yield rank, ranks, device
        # Gloo can deadlock if it is torn down while its thread still frees the last broadcast.
        dist.barrier()
    finally:
        dist.destroy_process_group()
