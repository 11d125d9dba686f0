"""The folder from which a killed packing resumes: its text, and each matrix that is finished."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save

from accel.compression.weights.recipe import PackedMatrix, UnpackableError
from accel.errors import AccelError, explained
from accel.io import locks, staging
from accel.io.packing_config import MatrixConfig
from accel.io.shards import READ_ERRORS, Shards

_LOCK = "in-use"


class Workspace:
    """Each file appears whole or not at all. Matrices that were packed together share one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.entries: dict[str, MatrixConfig] = {}
        self.paths: dict[str, Path] = {}
        for path in folder.glob("matrices-*.safetensors"):
            with self._reading(), safe_open(path, "pt") as file:
                for name, entry in file.metadata().items():
                    self.entries[name], self.paths[name] = MatrixConfig(**json.loads(entry)), path

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def add(self, matrices: dict[str, PackedMatrix]) -> None:
        """Replaces those that were added under the same names."""
        path = self.folder / f"matrices-{digest(list(matrices))}.safetensors"
        tensors = {
            f"{name}.{k}": x for name, own in matrices.items() for k, x in own.tensors.items()
        }
        entries = {name: json.dumps(asdict(own.entry)) for name, own in matrices.items()}
        self._write(path, tensors, entries)
        for name, own in matrices.items():
            self.entries[name], self.paths[name] = own.entry, path

    def matrix(self, name: str) -> PackedMatrix:
        file = Shards([self.paths[name]])
        keys = (key.rpartition(".") for key in file.shapes)
        tensors = {part: file.view(f"{name}.{part}") for owner, _, part in keys if owner == name}
        return PackedMatrix(self.entries[name], tensors)

    def save(self, name: str, tensors: dict[str, torch.Tensor]) -> None:
        self._write(self.folder / f"{name}.safetensors", tensors, None)

    def load(self, name: str) -> dict[str, torch.Tensor] | None:
        if not (path := self.folder / f"{name}.safetensors").exists():
            return None
        with self._reading(), safe_open(path, "pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118

    def _write(
        self, path: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str] | None
    ) -> None:
        content = save({key: x.contiguous() for key, x in tensors.items()}, metadata)
        with writing_in(self.folder):
            staging.write_file(path, content, is_private=True)

    def _reading(self) -> Any:
        return explained(f"{self.folder} is damaged; delete it to start afresh", *READ_ERRORS)


@contextmanager
def workspace_for(output: Path, key: object) -> Iterator[Workspace]:
    """`key` is all that the work depends on. The folder stays if a later run may finish it."""
    shared = staging.lasting_folder(output)
    with writing_in(shared):
        # It may hold the user's text.
        staging.make_private(shared)
        (own := shared / digest(key)).mkdir(exist_ok=True)
        lock = locks.hold(shared / _LOCK, f"another run is writing {output}")
    try:
        yield Workspace(own)
        shutil.rmtree(shared)
    except UnpackableError:
        shutil.rmtree(own)
        if not any(path.is_dir() for path in shared.iterdir()):
            shutil.rmtree(shared)
        raise
    finally:
        lock.release()


@contextmanager
def superseding(output: Path) -> Iterator[None]:
    """Removes the work of killed runs, once the block has written `output`."""
    shared = staging.lasting_folder(output)
    yield
    if shared.is_dir():
        with suppress(AccelError), locks.hold(shared / _LOCK, "it is in use"):
            shutil.rmtree(shared)


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AccelError(
            f"cannot write in {folder}: {error.strerror or error}; the same command will resume"
        ) from error


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
