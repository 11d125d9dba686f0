"""Host memory that grows in place: addresses are reserved once, and pages are committed on use."""

import copy
import mmap
import os
import re
import shutil
import sys
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

GROWTH_BYTES = 64 << 10
# A huge page is taken whole, so a region starts with small ones.
HUGE_BYTES, SMALL_REGION_BYTES = 2 << 20, 16 << 20
_HUGE_PAGES = "/sys/kernel/mm/transparent_hugepage"
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0


class NoRoomError(ValueError):
    pass


@dataclass(frozen=True)
class HostMemory:
    """With a `folder`, memory is mapped from an unnamed file there. A file cannot be pinned."""

    folder: Path | None = None
    is_pinned: bool = False

    def check_room(self, wanted: float) -> None:
        if wanted <= 0:
            return
        free = shutil.disk_usage(self.folder).free if self.folder else free_memory()
        if wanted > free:
            place = f"the disk of {self.folder}" if self.folder else "memory"
            raise NoRoomError(
                f"the scan's store needs {wanted / 1e9:.3g} GB more, and {place} has "
                f"{free / 1e9:.3g} free" + "; scan_dir maps it from a disk" * (not self.folder)
            )

    def reserve(self, count: int, capacity: int) -> list["Region"]:
        """Reserves `count` regions that may each grow to `capacity` bytes."""
        capacity += -capacity % HUGE_BYTES
        try:
            mapping = _Mapping(self, count * capacity)
        except OSError as error:
            raise NoRoomError(f"cannot map the scan's store: {error.strerror or error}") from error
        return [Region(mapping, index * capacity, capacity) for index in range(count)]


class _Mapping:
    def __init__(self, memory: HostMemory, size: int) -> None:
        self.memory, self.size, self.pinned = memory, size, list[int]()
        if memory.folder:
            self.file = tempfile.TemporaryFile(dir=memory.folder)  # noqa: SIM115 (closed below)
            weakref.finalize(self, self.file.close)
            self.file.truncate(size)
            self.map = mmap.mmap(self.file.fileno(), size)
        else:
            self.map = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
        if memory.is_pinned:
            weakref.finalize(self, _unpin, self.pinned, self.map).atexit = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Mapping":
        """An empty mapping: each region copies its own used bytes."""
        return _Mapping(self.memory, self.size)


class Region:
    """`data` is uint8 `[capacity]`, of which the first `nbytes` may be used."""

    def __init__(self, mapping: _Mapping, start: int, capacity: int) -> None:
        self._mapping, self._start, self.nbytes = mapping, start, 0
        self.data = torch.frombuffer(mapping.map, dtype=torch.uint8, count=capacity, offset=start)
        is_large = capacity > SMALL_REGION_BYTES and not mapping.memory.folder
        if is_large and hasattr(mmap, "MADV_HUGEPAGE") and Path(_HUGE_PAGES).exists():
            # A scan jumps between short runs, and would otherwise miss the TLB at each.
            rest = (start + SMALL_REGION_BYTES, capacity - SMALL_REGION_BYTES)
            mapping.map.madvise(mmap.MADV_HUGEPAGE, *rest)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Region":
        clone = Region(copy.deepcopy(self._mapping, memo), self._start, len(self.data))
        clone.grow(self.nbytes)
        clone.data[: self.nbytes] = self.data[: self.nbytes]
        return clone

    def grow(self, wanted: int) -> None:
        if wanted <= self.nbytes:
            return
        mapping = self._mapping
        size = wanted + -wanted % (HUGE_BYTES if wanted > SMALL_REGION_BYTES else GROWTH_BYTES)
        if size > len(self.data):
            raise NoRoomError(f"the scan's store has addresses for only {len(self.data)} bytes")
        if mapping.memory.folder and hasattr(os, "posix_fallocate"):
            # A full disk must show here. On a write to the mapping it would kill the process.
            try:
                offset = self._start + self.nbytes
                os.posix_fallocate(mapping.file.fileno(), offset, size - self.nbytes)
            except OSError as error:
                raise NoRoomError(f"cannot grow the scan's store: {error.strerror}") from error
        if mapping.memory.is_pinned:
            address = self.data.data_ptr() + self.nbytes
            if int(torch.cuda.cudart().cudaHostRegister(address, size - self.nbytes, 0)):
                raise NoRoomError(f"cannot pin {size - self.nbytes} more bytes of the scan's store")
            mapping.pinned.append(address)
        self.nbytes = size


def _unpin(addresses: Sequence[int], kept_mapped: mmap.mmap) -> None:
    torch.cuda.synchronize()
    for address in addresses:
        torch.cuda.cudart().cudaHostUnregister(address)


def free_memory() -> float:
    """What Linux says is available, within a container's limit. Elsewhere it is not known."""

    def number(path: str, pattern: str) -> float:
        try:
            found = re.search(pattern, Path(path).read_text(), re.MULTILINE)
        except OSError:
            found = None
        return int(found[1]) if found else float("inf")

    available = 1024 * number("/proc/meminfo", r"^MemAvailable:\s*(\d+)")
    limit, used = (
        number(f"/sys/fs/cgroup/memory.{name}", pattern)
        for name, pattern in (("max", r"^(\d+)"), ("stat", r"^anon (\d+)"))
    )
    return min(available, limit - used) if used < float("inf") else available
