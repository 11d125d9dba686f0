"""The `--learn` folder. Even after a crash it holds a complete drafter, or none yet."""

import hashlib
import itertools
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import BaseFileLock

from accel.errors import AccelError
from accel.io import locks, staging
from accel.io.drafter_files import CONFIG, FILES, WEIGHTS, DrafterFiles

LOCK, ORIGINAL = ".learning", "original"
# Holds the hash of the last weights learnt here. Only those are replaced without a backup.
WINNER = ".winner"


def find(folder: Path) -> DrafterFiles | None:
    """The drafter to resume from. A folder that holds anything else is refused."""
    if folder.exists() and not folder.is_dir():
        raise AccelError(f"--learn takes a folder, and {folder} is a file")
    staging.clear_leftovers(folder)
    if (folder / CONFIG).exists():
        files = DrafterFiles.find(folder)
        if not (folder / WEIGHTS).exists():
            raise AccelError(f"{folder} is in shards; give it as --draft, and --learn a new folder")
        return files
    ours = {LOCK, WINNER, *FILES} if (folder / LOCK).exists() else set()
    if staging.names_in(folder) - ours:
        raise AccelError(f"{folder} is neither empty nor a drafter, so --learn leaves it alone")
    return None


def lock(folder: Path) -> BaseFileLock:
    """Lock other servers out of the folder."""
    try:
        # A drafter can leak the text that it has learnt from.
        staging.make_private(folder)
        return locks.hold(folder / LOCK, f"another server is learning in {folder}")
    except OSError as error:
        raise AccelError(f"cannot write to {folder}: {error.strerror}") from error


def replace(folder: Path, write: Callable[[Path], None]) -> None:
    """Replace the drafter. `write` fills an empty folder with one of the same shape.

    An interruption is safe: any version's vocabulary works with any version's weights, and the
    config, which marks the folder as a drafter, is moved last.
    """
    with staging.staged_folder(folder, lambda: (WINNER, *FILES), CONFIG, is_private=True) as new:
        write(new)
        (new / WINNER).write_text(_hash_of(new))
        _keep_original(folder)


def _keep_original(folder: Path) -> None:
    """Back up a drafter that was not learnt here, unless a backup exists."""
    if not (folder / CONFIG).exists():
        return
    present = _hash_of(folder)
    if (folder / WINNER).exists() and (folder / WINNER).read_text() == present:
        return
    for number in itertools.count(1):
        copy = folder / (ORIGINAL if number == 1 else f"{ORIGINAL}-{number}")
        if (copy / WEIGHTS).is_file() and _hash_of(copy) == present:
            return
        if not copy.exists():
            break
    with staging.staged_folder(copy, is_private=True) as new:
        for name in staging.names_in(folder).intersection(FILES):
            shutil.copyfile(folder / name, new / name)


def _hash_of(drafter: Path) -> str:
    with (drafter / WEIGHTS).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
