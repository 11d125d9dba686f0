"""The answers that a drafter learns from, on disk."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from accel.io.staging import staged_file
from drafters.train.examples import Example


class Store:
    """Numbered files, written atomically and memory-mapped.

    Attributes:
        tokens: the total length of the answers.
        seconds: the time that generating them took.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.examples: list[Example] = []
        self.files = self.tokens = self.nbytes = 0
        self.seconds = 0.0
        while self._next_path().exists():
            self._open_next()

    def add(self, examples: Sequence[Example], seconds: float) -> None:
        tensors = {
            f"{index}.{name}": tensor.contiguous()
            for index, example in enumerate(examples)
            for name, tensor in example._asdict().items()
        }
        save_atomically(self._next_path(), tensors, {"seconds": str(seconds)})
        self._open_next()

    def delete(self) -> None:
        """Delete the store's files, and leave any others."""
        while self.files:
            self.files -= 1
            self._next_path().unlink()
        with suppress(OSError):
            self._folder.rmdir()

    def _next_path(self) -> Path:
        return self._folder / f"{self.files:05}.safetensors"

    def _open_next(self) -> None:
        path = self._next_path()
        try:
            with safe_open(path, "pt") as file:
                examples = [
                    Example(*(file.get_tensor(f"{index}.{name}") for name in Example._fields))
                    for index in range(len(file.keys()) // len(Example._fields))
                ]
                self.seconds += float(file.metadata()["seconds"])
        except (SafetensorError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged; delete it to write it again: {error}") from error
        self.examples += examples
        self.files += 1
        self.tokens += sum(len(example.teacher_ids) for example in examples)
        self.nbytes += sum(example.nbytes for example in examples)


def save_atomically(path: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> None:
    try:
        with staged_file(path, is_private=True) as staged:
            save_file(tensors, staged, metadata)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error
