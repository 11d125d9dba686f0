"""Reads a checkpoint's tensors piece by piece, and writes them shard by shard."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from accel.errors import AccelError, explained, first_line
from accel.io.json_files import write_json

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD_BYTES = 1 << 30
CHECKED_VALUES = 1 << 24
READ_ERRORS = (OSError, SafetensorError)


class Shards:
    def __init__(self, paths: Sequence[str | Path]) -> None:
        self.folder = Path(paths[0]).parent if paths else Path()
        self._paths: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        for path in map(Path, paths):
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118 (not a dictionary)
                    self._paths[name] = path
                    self.shapes[name] = tuple(file.get_slice(name).get_shape())
                    self.dtypes[name] = file.get_slice(name).get_dtype()

    def require(self, name: str, shape: Sequence[int]) -> None:
        if name not in self.shapes:
            raise AccelError(f"{self.folder} lacks the tensor {name}")
        if (found := self.shapes[name]) != tuple(shape):
            raise AccelError(f"{name} in {self.folder} has shape {found}, not {tuple(shape)}")

    def view(self, name: str) -> torch.Tensor:
        """The memory-mapped tensor. Only the parts that are accessed are loaded."""
        with _opened(self._paths[name]) as file:
            tensor: torch.Tensor = file.get_tensor(name)
            return tensor

    def finite(self, name: str) -> torch.Tensor:
        """Like `view`, but checks that every value is finite."""
        tensor = self.view(name)
        parts = tensor.flatten().split(CHECKED_VALUES) if tensor.is_floating_point() else ()
        if not all(part.float().isfinite().all() for part in parts):
            raise AccelError(f"{name} in {self.folder} is not finite")
        return tensor


def _opened(path: Path) -> Any:
    with explained(f"{path} is missing, truncated or damaged", *READ_ERRORS):
        return safe_open(path, "pt")


def write(folder: Path, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Writes in transformers' layout, with at most one shard in memory."""
    shards: list[list[str]] = []
    pending: dict[str, torch.Tensor] = {}
    total = 0

    def flush() -> None:
        try:
            save_file(pending, folder / f"{len(shards)}.part", {"format": "pt"})
        except SafetensorError as error:
            raise OSError(first_line(error)) from error
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and tensor.nbytes + sum(x.nbytes for x in pending.values()) > SHARD_BYTES:
            flush()
        pending[name] = tensor.contiguous()
        total += tensor.nbytes
    flush()
    places: dict[str, str] = {}
    for index, names in enumerate(shards):
        file = f"model-{index + 1:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else WHOLE
        (folder / f"{index}.part").rename(folder / file)
        places |= dict.fromkeys(names, file)
    if len(shards) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})
