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
from accel.train.offline.store import Store, save_atomically

MANIFEST, LOCK = "answers.json", "lock"


class Saved(NamedTuple):
    state: dict[str, torch.Tensor]
    steps: int
    seconds: float


class Workspace:
    """One rank's part of the work folder. Use it inside `locked`.

    Args:
        answers: the settings that the answers depend on. A folder made with others is refused.
        training: the other settings of the training. Each combination has its own state file.
    """

    def __init__(
        self, folder: Path, rank: int, answers: dict[str, Any], training: dict[str, Any]
    ) -> None:
        self._shared, self._folder = folder, _rank_folder(folder, rank)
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
                metadata = file.metadata()
                return Saved(state, int(metadata["steps"]), float(metadata["seconds"]))
        except (SafetensorError, KeyError, TypeError) as error:
            raise AccelError(f"{self._state} is damaged; delete it to train afresh") from error

    def save(self, saved: Saved) -> None:
        metadata = {"steps": str(saved.steps), "seconds": str(saved.seconds)}
        save_atomically(self._state, {k: x.contiguous() for k, x in saved.state.items()}, metadata)

    def clear(self, keep_answers: bool) -> None:
        self._state.unlink(missing_ok=True)
        if not keep_answers:
            self.held_out.delete()
            self.answers.delete()
            for pattern in ("state-*.safetensors", MANIFEST, LOCK):
                for path in self._folder.glob(pattern):
                    path.unlink()
            # The folders stay if they hold another rank's part, or a file of the user's.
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
    staging.make_private(_rank_folder(folder, rank))
    lock = locks.hold(_rank_folder(folder, rank) / LOCK, f"another run is using {folder}")
    try:
        yield
    finally:
        lock.release()


def _rank_folder(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}"


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
