"""Atomic writes: files go into a hidden staging folder first, and are then renamed into place.

A failure keeps the old files. Only files that the caller lists as accel's own are ever replaced.
The leftovers of a killed process are cleared by the next one that writes nearby.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from accel.errors import AccelError
from accel.io import user_cache

PREFIX = ".accel-staging-"
_LOCK, _PLAN, _NEW, _READY = "lock", "plan.json", "new", "ready"


@contextmanager
def staged_folder(
    target: Path,
    replaceable: Callable[[], Collection[str]] = tuple,
    last: str | None = None,
    is_private: bool = False,
) -> Iterator[Path]:
    """Yields an empty folder, whose files go into `target` if the block ends normally.

    Args:
        replaceable: gives the files in `target` that accel wrote, and that the new ones replace.
            It is called at the end, since the block may take hours.
        last: the file that marks the folder as complete, and so is moved in last.
        is_private: whether only the owner may read the files, or a folder that is made for them.
    """
    with scratch_folder(target) as scratch:
        (new := scratch / _NEW).mkdir()
        yield new
        names = sorted(files_in(new), key=lambda name: name == last)
        _flush(new, names, is_private)
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            new.rename(target)
            return
        old = set(replaceable())
        if taken := [name for name in names if name not in old and os.path.lexists(target / name)]:
            spare = Path(tempfile.mkdtemp(prefix=f"{target.name}-", dir=scratch.parent))
            new.replace(spare)
            raise AccelError(f"{target / taken[0]} is in the way, so the result is in {spare}")
        found = {name: _identity(target / name) for name in (*old.difference(names), *names)}
        plan = {"target": os.path.relpath(target, scratch), "new": names, "found": found}
        (scratch / _PLAN).write_text(json.dumps(plan))
        # The commit point. If this process dies after it, the next one finishes the write.
        new.rename(scratch / _READY)


def write_file(path: Path, content: bytes, is_private: bool = False) -> None:
    """Replaces a file that the caller has found to be accel's own."""
    if path.exists() and not path.is_file():
        # Such as /dev/stdout.
        path.write_bytes(content)
        return
    with staged_file(path, is_private) as staged:
        staged.write_bytes(content)


@contextmanager
def staged_file(path: Path, is_private: bool = False) -> Iterator[Path]:
    """Yields a temporary path, whose file replaces `path` if the block ends normally."""
    path = path.resolve()
    is_private = is_private or is_private_file(path)
    with staged_folder(path.parent, lambda: [path.name], is_private=is_private) as stage:
        yield stage / path.name


@contextmanager
def scratch_folder(target: Path) -> Iterator[Path]:
    """A private folder on the file system of `target`, which lasts as long as the block."""
    clear_leftovers(target)
    with locked_folder(_nearest_folder(target)) as scratch:
        yield scratch


@contextmanager
def locked_folder(place: Path) -> Iterator[Path]:
    """As `scratch_folder`, without the listing of `place` that clears leftovers."""
    scratch = Path(tempfile.mkdtemp(prefix=PREFIX, dir=place))
    with FileLock(scratch / "unlocked") as lock:
        try:
            # Renamed only once locked, so that no other process mistakes the folder for a leftover.
            os.rename(lock.lock_file, scratch / _LOCK)
            yield scratch
        finally:
            try:
                _finish(scratch)
            except (KeyboardInterrupt, SystemExit):
                # Half of the renames would leave neither the old files nor the new.
                _finish(scratch)
                raise


def lasting_folder(target: Path) -> Path:
    """Where work for `target` may wait for the next run, unseen by `names_in`.

    It may hold the user's text, so it is never inside a result, which may be uploaded.
    """
    place = target.parent
    is_blocked = place.is_dir() and not os.access(place, os.W_OK)
    if (is_blocked or target.is_mount()) and not names_in(target):
        place = target
    elif is_blocked:
        place = user_cache.folder("work")
    return place / f"{PREFIX}work-{user_cache.name_for(target)}"


def clear_leftovers(target: Path) -> None:
    """Clears staging folders that this user's dead processes left in and beside `target`."""
    for place in {_nearest_folder(target), _nearest_folder(target.parent)}:
        for scratch in place.glob(f"{PREFIX}*"):
            with suppress(OSError):
                is_ours = scratch.lstat().st_uid == os.getuid() and not scratch.is_symlink()
                if is_ours and (scratch / _LOCK).is_file():
                    with FileLock(scratch / _LOCK, blocking=False):
                        _finish(scratch)


def names_in(folder: Path) -> set[str]:
    """The names in a folder, if it exists, without system files and staging folders."""
    names = {path.name for path in folder.iterdir()} if folder.is_dir() else set()
    return {name for name in names - {".DS_Store", "lost+found"} if not name.startswith(PREFIX)}


def files_in(folder: Path) -> set[str]:
    """The relative paths of all files under `names_in(folder)`, at any depth."""
    paths = [folder / name for name in names_in(folder)]
    paths += [inner for path in paths if path.is_dir() for inner in path.rglob("*")]
    return {path.relative_to(folder).as_posix() for path in paths if not path.is_dir()}


def check_writable(target: Path) -> None:
    """Fails early if `target` cannot be written."""
    nearest = next(place for place in (target, *target.parents) if place.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise AccelError(f"cannot write {target}: {nearest} is not a writable folder")


def is_private_file(path: Path) -> bool:
    return path.is_file() and not path.stat().st_mode & 0o044


def make_private(folder: Path) -> None:
    """Best effort, since another user may own a mount. accel's files there are still private."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(PermissionError):
        folder.chmod(folder.stat().st_mode & ~0o077)


def _nearest_folder(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if place.is_dir())


def _flush(folder: Path, names: list[str], is_private: bool) -> None:
    if is_private:
        folder.chmod(0o700)
    for name in names:
        # Libraries create files with modes of their own.
        (folder / name).chmod(folder.stat().st_mode & 0o666)
        # Some file systems report a full disk only at fsync.
        with (folder / name).open("rb") as file:
            os.fsync(file.fileno())


def _identity(path: Path) -> list[int] | None:
    return [path.lstat().st_size, path.lstat().st_mtime_ns] if os.path.lexists(path) else None


def _finish(scratch: Path) -> None:
    if (ready := scratch / _READY).exists():
        plan = json.loads((scratch / _PLAN).read_text())
        target = (scratch / plan["target"]).resolve()
        for name, identity in plan["found"].items():
            # After a kill, the user may have put a file there.
            if _identity(target / name) not in (identity, None):
                continue
            if name not in plan["new"]:
                (target / name).unlink(missing_ok=True)
            elif (ready / name).exists():
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                os.replace(ready / name, target / name)
    # The lock goes last, so that a kill meanwhile still leaves a folder that the next run clears.
    for part in scratch.glob("*"):
        shutil.rmtree(part, ignore_errors=True)
    shutil.rmtree(scratch, ignore_errors=True)
