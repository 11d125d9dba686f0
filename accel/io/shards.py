"""Reads and writes a checkpoint's tensors, with one of them in memory at a time."""

import functools
import itertools
import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from accel.errors import AccelError, explained
from accel.io.json_files import write_json

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD_BYTES = 1 << 30
CHECKED_VALUES = 1 << 20
# What has been read of a mapping stays resident, so a file is mapped anew after this much.
MAPPED_BYTES = 1 << 24
COPIED_BYTES = 1 << 22
READ_ERRORS = (OSError, SafetensorError)
# A file starts with its header's size, in this many bytes. The data is aligned to as many.
_WORD = 8


class Shards:
    def __init__(self, paths: Sequence[str | Path]) -> None:
        self.folder = Path(paths[0]).parent if paths else Path()
        self._paths: dict[str, Path] = {}
        self._kinds: dict[str, torch.dtype] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        for path in map(Path, paths):
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118 (not a dictionary)
                    self._paths[name] = path
                    self.shapes[name] = tuple(file.get_slice(name).get_shape())
                    self.dtypes[name] = file.get_slice(name).get_dtype()

    def require(self, name: str, shape: Sequence[int]) -> None:
        check_shape(name, self.shapes.get(name), shape, self.folder)

    def view(self, name: str) -> torch.Tensor:
        """The memory-mapped tensor. Only the parts that are accessed are loaded."""
        return next(self.views([name]))[1]

    def views(self, names: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """Like `view` for each name, without parsing a file's header for every small tensor."""
        for path, own in itertools.groupby(names, self._paths.__getitem__):
            mapped = MAPPED_BYTES
            for name in own:
                if mapped >= MAPPED_BYTES:
                    file, mapped = _opened(path), 0
                mapped += (tensor := file.get_tensor(name)).nbytes
                yield name, tensor

    def outline(self, name: str) -> torch.Tensor:
        """The tensor on the meta device."""
        if (kind := self.dtypes[name]) not in self._kinds:
            self._kinds[kind] = self.view(name).dtype
        return torch.empty(self.shapes[name], dtype=self._kinds[kind], device="meta")

    @property
    def nbytes(self) -> int:
        return sum(self.outline(name).nbytes for name in self.shapes)

    def finite(self, name: str) -> torch.Tensor:
        """Like `view`, but checks that every value is finite."""
        self._check_finite(name, tensor := self.view(name))
        return tensor

    def check_finite(self) -> None:
        for name, tensor in self.views(self.shapes):
            self._check_finite(name, tensor)

    def _check_finite(self, name: str, tensor: torch.Tensor) -> None:
        parts = tensor.flatten().split(CHECKED_VALUES) if tensor.is_floating_point() else ()
        if not all(part.float().isfinite().all() for part in parts):
            raise AccelError(f"{name} in {self.folder} is not finite")


def check_shape(
    name: str, found: tuple[int, ...] | None, shape: Sequence[int], folder: Path
) -> None:
    if found is None:
        raise AccelError(f"{folder} lacks the tensor {name}")
    if found != tuple(shape):
        raise AccelError(f"{name} in {folder} has shape {found}, not {tuple(shape)}")


def _opened(path: Path) -> Any:
    with explained(f"{path} is missing, truncated or damaged", *READ_ERRORS):
        return safe_open(path, "pt")


class _Spooled(NamedTuple):
    """A tensor whose bytes wait in a scratch file."""

    dtype: torch.dtype
    shape: torch.Size
    start: int
    nbytes: int


def write(folder: Path, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Writes in transformers' layout.

    The library's writer needs all of a shard's tensors in memory, since the header comes first.
    Here they wait in a scratch file.
    """
    shards: list[list[str]] = []
    pending: dict[str, _Spooled] = {}
    total = 0

    def flush() -> None:
        _write_shard(folder / f"{len(shards)}.part", pending, spool)
        shards.append(list(pending))
        pending.clear()
        spool.truncate(spool.seek(0))

    with tempfile.TemporaryFile(dir=folder) as spool:
        for name, tensor in tensors:
            if pending and tensor.nbytes + spool.tell() > SHARD_BYTES:
                flush()
            pending[name] = _Spooled(tensor.dtype, tensor.shape, spool.tell(), tensor.nbytes)
            flat = tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,))
            total += spool.write(flat.view(torch.uint8).numpy().data)
            del tensor, flat
        flush()
    places: dict[str, str] = {}
    for index, names in enumerate(shards):
        file = f"model-{index + 1:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else WHOLE
        (folder / f"{index}.part").rename(folder / file)
        places |= dict.fromkeys(names, file)
    if len(shards) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})


def _write_shard(path: Path, tensors: dict[str, _Spooled], spool: IO[bytes]) -> None:
    # With the widest types first, every tensor is aligned, and so can be mapped.
    ordered = sorted(tensors.items(), key=lambda pair: (-pair[1].dtype.itemsize, pair[0]))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, own in ordered:
        span = (end, end := end + own.nbytes)
        header[name] = {"dtype": _stored_name(own.dtype), "shape": own.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _WORD)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(_WORD, "little") + text)
        for _, own in ordered:
            spool.seek(own.start)
            for done in range(0, own.nbytes, COPIED_BYTES):
                file.write(spool.read(min(COPIED_BYTES, own.nbytes - done)))


@functools.cache
def _stored_name(dtype: torch.dtype) -> str:
    [(_, entry)] = safetensors.deserialize(
        safetensors.torch.save({"": torch.empty(1, dtype=dtype)})
    )
    return str(entry["dtype"])
