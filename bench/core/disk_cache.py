"""Files that are slow to make, each named by a hash of all that it was made from."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file, save_file

from accel.errors import explained
from accel.io import staging
from accel.io.checkpoint import Checkpoint
from accel.io.shards import READ_ERRORS

# Raise this when a change to the code changes what any file holds.
VERSION = 1

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class DiskCache:
    """One model's files in `folder`. `stamp` changes whenever the model's own files do."""

    folder: Path
    model: str
    stamp: str

    def path(self, name: str, key: object) -> Path:
        """`name` has the ending. `key`'s repr tells the file from the model's others."""
        stem, ending = name.rsplit(".", 1)
        digest = hashlib.sha256(repr((VERSION, self.stamp, key)).encode()).hexdigest()
        return self.folder / f"{self.model}-{stem}-{digest[:16]}.{ending}"

    def file(self, name: str, key: object, write: Callable[[Path], None]) -> Path:
        """Calls `write` unless the file is there. A file appears only once it is whole."""
        if not (path := self.path(name, key)).exists():
            # Predictions on a user's text give that text away.
            with staging.staged_file(path, is_private=True) as staged:
                write(staged)
        return path

    def tensors(self, name: str, key: object, make: Callable[[], Tensors]) -> Tensors:
        path = self.tensor_file(name, key, make)
        with explained(f"{path} is damaged; delete it", *READ_ERRORS):
            return load_file(path)

    def tensor_file(self, name: str, key: object, make: Callable[[], Tensors]) -> Path:
        return self.file(f"{name}.safetensors", key, partial(self._save, make))

    def _save(self, make: Callable[[], Tensors], path: Path) -> None:
        tensors = make()
        with explained(f"cannot write in {self.folder}", *READ_ERRORS):
            save_file(tensors, path)


@contextmanager
def opened(folder: Path | None, checkpoint: Checkpoint) -> Iterator[DiskCache]:
    """Without a `folder`, the files last as long as the block."""
    own = ["config.json", *sorted(checkpoint.tokenizer_files())]
    paths = [*(checkpoint.folder / name for name in own), *checkpoint.weight_files()]
    # The fingerprint reads only a few rows, so it would miss most changes of a tensor.
    stamp = repr([(str(x.resolve()), x.stat().st_size, x.stat().st_mtime_ns) for x in paths])
    model = Path(checkpoint.name).name
    if folder is None:
        with TemporaryDirectory() as temporary:
            yield DiskCache(Path(temporary), model, stamp)
        return
    staging.check_writable(folder := folder.expanduser().resolve())
    folder.mkdir(parents=True, exist_ok=True)
    yield DiskCache(folder, model, stamp)
