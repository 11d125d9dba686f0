"""The folder of `--learn`. Between any two system calls it holds a whole drafter, or none yet."""

import fcntl
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import IO

from accel.drafter_files import CONFIG, VOCABULARY, WEIGHTS, DrafterFiles
from accel.errors import AccelError

LOCK, STAGING = ".learning", ".next"


def find(folder: Path) -> DrafterFiles | None:
    """The drafter to go on from. A folder that holds anything else is refused."""
    if folder.exists() and not folder.is_dir():
        raise AccelError(f"--learn takes a folder, and {folder} is a file")
    if (folder / CONFIG).exists():
        files = DrafterFiles.find(folder)
        if not (folder / WEIGHTS).exists():
            raise AccelError(f"{folder} is in shards; give it as --draft, and --learn a new folder")
        return files
    ours = {LOCK, STAGING, VOCABULARY, WEIGHTS} if (folder / LOCK).exists() else set()
    if folder.exists() and {path.name for path in folder.iterdir()} - ours - {"lost+found"}:
        raise AccelError(f"{folder} is neither empty nor a drafter, so --learn leaves it alone")
    return None


def lock(folder: Path) -> IO[str]:
    """Keeps other servers out until the result is closed."""
    try:
        # A drafter can give away the text that it has learnt from.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        file = (folder / LOCK).open("w")
    except OSError as error:
        raise AccelError(f"cannot write to {folder}: {error.strerror}") from error
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise AccelError(f"another server is learning in {folder}") from None
    return file


def replace(folder: Path, write: Callable[[Path], None]) -> None:
    """`write` fills an empty folder with a drafter of the shape that is there already.

    The folder itself stays, since it may be a mount. Any version's vocabulary goes with any
    version's weights, and the config, which makes it a drafter, comes last.
    """
    staging = folder / STAGING
    shutil.rmtree(staging, ignore_errors=True)
    try:
        staging.mkdir()
        write(staging)
        names = [name for name in (VOCABULARY, WEIGHTS, CONFIG) if (staging / name).exists()]
        for name in names:
            # Some file systems report a full disk only now.
            with (staging / name).open("r+b") as file:
                os.fsync(file.fileno())
        if VOCABULARY not in names:
            (folder / VOCABULARY).unlink(missing_ok=True)
        for name in names:
            os.replace(staging / name, folder / name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
