"""The folder from which a killed run resumes: the answers, and the trainer's latest state."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from accel.errors import AccelError
from accel.io import locks, staging
from accel.io.json_files import read_json
from accel.train.offline.store import Store, write_whole

MANIFEST, LOCK = "answers.json", "lock"


class Saved(NamedTuple):
    state: dict[str, torch.Tensor]
    steps: int
    seconds: float


class Workspace:
    """One rank's part of a folder that is `locked`.

    Args:
        answers: all that the answers depend on. A folder that holds others is refused.
        training: all else that the training depends on. Each such run has its own state.
    """

    def __init__(
        self, folder: Path, rank: int, answers: dict[str, Any], training: dict[str, Any]
    ) -> None:
        self._shared, self._folder = folder, _own(folder, rank)
        self._claim(json.loads(json.dumps(answers)))
        self.held_out, self.answers = (Store(self._folder / n) for n in ("held-out", "answers"))
        self._state = self._folder / f"state-{digest(training)[:16]}.safetensors"

    @property
    def has_state(self) -> bool:
        return self._state.exists()

    def load(self) -> Saved | None:
        if not self.has_state:
            return None
        try:
            with safe_open(self._state, "pt") as file:
                state = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
                notes = file.metadata()
                return Saved(state, int(notes["steps"]), float(notes["seconds"]))
        except (SafetensorError, KeyError, TypeError) as error:
            raise AccelError(f"{self._state} is damaged; delete it to train afresh") from error

    def save(self, saved: Saved) -> None:
        notes = {"steps": str(saved.steps), "seconds": str(saved.seconds)}
        write_whole(self._state, {k: x.contiguous() for k, x in saved.state.items()}, notes)

    def clear(self, keep_answers: bool) -> None:
        self._state.unlink(missing_ok=True)
        if not keep_answers:
            self.held_out.delete()
            self.answers.delete()
            for pattern in ("state-*.safetensors", MANIFEST, LOCK):
                for path in self._folder.glob(pattern):
                    path.unlink()
            # They stay if they hold another rank's part, or a file of the user's.
            with suppress(OSError):
                self._folder.rmdir()
                self._shared.rmdir()

    def _claim(self, wanted: dict[str, Any]) -> None:
        path = self._folder / MANIFEST
        if not any(self._folder.glob("*/*.safetensors")):
            staging.write_file(path, json.dumps(wanted, indent=2).encode(), is_private=True)
        found = read_json(path)
        if changed := [key for key in wanted if found.get(key) != wanted[key]]:
            raise AccelError(
                f"{self._shared} holds the answers of a run with another {changed[0]}; "
                "delete it, or give another --work"
            )


@contextmanager
def locked(folder: Path, rank: int) -> Iterator[None]:
    # It holds the user's prompts and the answers to them.
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    staging.make_private(_own(folder, rank))
    lock = locks.hold(_own(folder, rank) / LOCK, f"another run is using {folder}")
    try:
        yield
    finally:
        lock.release()


def _own(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}"


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
