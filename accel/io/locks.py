"""Stops two accel processes from using the same folder."""

from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from accel.errors import AccelError


def hold(path: Path, refusal: str) -> BaseFileLock:
    """Locks a private file until `release` or exit. If it is already locked, raises `refusal`."""
    lock = FileLock(path, mode=0o600, blocking=False, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        raise AccelError(refusal) from None
    return lock
