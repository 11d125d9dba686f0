"""The target's answers with its features, and their store on disk."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

TEACHER_TOKENS = 8


class Example(NamedTuple):
    """A prompt and its answer, as the very ids that the target read and wrote.

    Attributes:
        tokens: `[n]`.
        features: `[n - 1, taps, hidden]`. The target never ran on the last token.
        teacher_ids: `[answer, k]`, the likeliest tokens in the place of each answer token.
        teacher_logits: `[answer, k]`.
    """

    tokens: torch.Tensor
    features: torch.Tensor
    teacher_ids: torch.Tensor
    teacher_logits: torch.Tensor

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) - len(self.teacher_ids)

    @property
    def anchors(self) -> range:
        """The positions that a round can start from: all of the answer but its last token."""
        return range(self.prompt_length, len(self.tokens) - 1)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self)

    def to(self, device: torch.device) -> "Example":
        return Example(*(tensor.to(device) for tensor in self))


def teacher_of(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`topk` of `[rows, vocabulary]`. On a CPU it is quicker to find the best runs first."""
    run = 64
    if logits.shape[1] % run or logits.shape[1] < run * TEACHER_TOKENS:
        return logits.topk(TEACHER_TOKENS)
    runs = logits.unflatten(1, (-1, run)).amax(2).topk(TEACHER_TOKENS).indices
    ids = (runs[:, :, None] * run + torch.arange(run, device=runs.device)).flatten(1)
    scores, places = logits.gather(1, ids).topk(TEACHER_TOKENS)
    return scores, ids.gather(1, places)


class Store:
    """Numbered files that appear whole or not at all. They are mapped, and not read into memory.

    Attributes:
        tokens: how many the answers have.
        seconds: how long they took to write.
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
        write_whole(self._next_path(), tensors, {"seconds": str(seconds)})
        self._open_next()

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


def write_whole(path: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> None:
    """A kill at any point leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    try:
        save_file(tensors, partial, metadata)
    except SafetensorError as error:
        partial.unlink(missing_ok=True)
        raise OSError(f"cannot write {path}: {error}") from error
    os.replace(partial, path)
