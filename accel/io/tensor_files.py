"""Private safetensors files that say what they are, and show any damage."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from accel.errors import AccelError, explained
from accel.io import staging
from accel.io.json_files import check_version, reporting_damage
from accel.utils.digests import digest_of


class Contents(NamedTuple):
    header: dict[str, Any]
    tensors: Mapping[str, torch.Tensor]


class TensorFormat(NamedTuple):
    """`key` is the header's in the file's metadata, and `noun` is for messages."""

    key: str
    noun: str
    version: int

    def write(self, path: Path, contents: Contents) -> None:
        """Atomically, and for the owner alone. It replaces only its own kind of file."""
        with explained(f"cannot write {path}", OSError, SafetensorError):
            if path.exists() and not path.is_file():
                raise AccelError(f"cannot write {path}: it is a folder or a device; name a file")
            staging.check_writable(path.parent)
            if path.exists() and path.stat().st_size and not self._describes(path):
                raise AccelError(f"{path} is not {self.noun}, or is damaged, and is left alone")
            with staging.staged_file(path, is_private=True) as staged:
                self.dump(staged, contents)

    def dump(self, path: Path, contents: Contents) -> None:
        """For a caller that stages the file itself."""
        tensors = {name: x.contiguous() for name, x in contents.tensors.items()}
        header = json.dumps({"format_version": self.version} | contents.header)
        save_file(tensors, path, {self.key: header, "digest": _digest(header, tensors)})

    def read(self, path: Path) -> Contents:
        if not os.path.isfile(path):
            raise AccelError(f"there is no file {path}")
        with (
            explained(f"cannot read {path}", OSError),
            explained(f"{path} is truncated, or is not {self.noun}", SafetensorError),
            safe_open(path, "pt") as file,
        ):
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys() if self.key in metadata}  # noqa: SIM118
        if self.key not in metadata:
            raise AccelError(f"{path} is not {self.noun}")
        with reporting_damage(str(path), RecursionError):
            header = dict(json.loads(metadata[self.key]))
        check_version(header, path, self.version)
        if metadata.get("digest") != _digest(metadata[self.key], tensors):
            raise AccelError(f"{path} is damaged: its bytes are not those that were written")
        return Contents(header, tensors)

    def _describes(self, path: Path) -> bool:
        with suppress(SafetensorError), safe_open(path, "pt") as file:
            return self.key in (file.metadata() or {})
        return False


def _digest(header: str, tensors: Mapping[str, torch.Tensor]) -> str:
    names = sorted(tensors)
    listed = [(name, list(tensors[name].shape), tensors[name].element_size()) for name in names]
    return digest_of(map(tensors.__getitem__, names), (header + json.dumps(listed)).encode())
