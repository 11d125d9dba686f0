"""The interface of a stage of `compress`, and of the part that it stores in a bundle.

The command line builds its flags from the stages' options, and `--help` must not wait for torch.
So a stage's file imports torch and the libraries inside the functions that use them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

if TYPE_CHECKING:
    import torch

    from accel.compression.job import Job
    from accel.io.bundle import Bundle


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[object]]


# What `accel inspect` prints: a label with its text, or a table.
Report = Iterator[tuple[str, str] | Table]


class Part:
    """One entry under "parts" in the manifest, and its tensors.

    Attributes:
        file_prefix: starts the name of its tensor file. Format 1's first parts have none.
        is_private: whether it was copied from a bundle that only its owner may read.
    """

    name: ClassVar[str]
    file_prefix: ClassVar[str] = "accel."
    is_private = False

    @classmethod
    def file(cls) -> str:
        return f"{cls.file_prefix}{cls.name}.safetensors"

    @classmethod
    def of(cls, bundle: Bundle | None) -> Self | None:
        return bundle.part(cls.name, cls.read) if bundle else None

    @classmethod
    def read(cls, entry: dict[str, Any], bundle: Bundle) -> Self:
        """A `KeyError`, `TypeError` or `ValueError` is reported as a damaged bundle."""
        raise NotImplementedError

    def entry(self) -> dict[str, Any]:
        raise NotImplementedError

    def tensors(self) -> dict[str, torch.Tensor]:
        return {}

    def write(self, folder: Path) -> dict[str, Any]:
        from accel.io.bundle import save_tensors

        if tensors := self.tensors():
            return self.entry() | {"sha256": save_tensors(folder / self.file(), tensors)}
        return self.entry()

    @classmethod
    def describe(cls, bundle: Bundle) -> dict[str, Any]:
        """Its fields in `accel inspect --json`, also for a bundle without this part."""
        return {cls.name: bundle.manifest["parts"].get(cls.name)}

    @staticmethod
    def report(described: dict[str, Any]) -> Report:
        """Its lines in `accel inspect`. `described` holds the fields of all parts."""
        raise NotImplementedError


class Stage:
    """One step of `compress`. Every stage is constructed, and rejects conflicting options.

    If it `is_asked` for, `check` runs before the model is loaded, and `run` after all checks.

    Attributes:
        label: names what was asked for, in messages.
        uses_data: whether it calibrates or trains on text.
        uses_ranks: whether it shares its work under torchrun. The first rank then does all that
            one process would, and the others only `assist` this stage.
    """

    part: ClassVar[type[Part]]
    label: str
    uses_data: bool
    uses_ranks = False

    def __init__(self, options: Any) -> None:
        raise NotImplementedError

    @staticmethod
    def is_asked(options: Any) -> bool:
        raise NotImplementedError

    def check(self, job: Job) -> None:
        pass

    def run(self, job: Job) -> Part:
        raise NotImplementedError

    def assist(self, job: Job) -> None:
        raise NotImplementedError


def listed(fields: Any) -> str:
    """Formats a manifest object on one line, without its hashes."""
    if not isinstance(fields, dict):
        return "none needed"
    return ", ".join(f"{key} {value}" for key, value in fields.items() if "sha" not in key)
