"""Sets up the process group under torchrun."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from accel.utils import loopback


@contextmanager
def joined(device: str | None, work: Path) -> Iterator[tuple[int, int, str | None]]:
    """Yield this process's rank, the world size and its device."""
    if (ranks := int(os.environ.get("WORLD_SIZE", "1"))) == 1:
        yield 0, 1, device
        return
    if device in (None, "auto", "cuda") and torch.cuda.is_available():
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
    dist.init_process_group(backend, init_method, world_size=ranks, rank=rank)
    try:
        yield rank, ranks, device
        # Gloo can deadlock if it is torn down while its thread still frees the last broadcast.
        dist.barrier()
    finally:
        dist.destroy_process_group()
