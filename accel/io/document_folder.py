"""A folder of documents that have been read, with a size limit. Processes may share it.

It needs no lock: a file appears by a rename, and a reader keeps one that is deleted meanwhile.
"""

import hashlib
import json
import math
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError

from accel.config.schema import Location
from accel.errors import AccelError, explained, first_line, warn
from accel.io import staging
from accel.io.tensor_files import Contents, TensorFormat
from accel.utils.units import size

DEFAULT_GB = 20.0
DOCUMENT = TensorFormat("accel_document", "a stored document", 1)
# A listing for each file would make filling the folder quadratic. So each frees this share of what
# is held, which the process then fills unlisted. Others do not see that, and may pass the limit.
_ROOM_SHARE = 0.01
_OURS = re.compile(r"accel-[0-9a-f]{64}\.safetensors")


def key_of(*fields: object) -> str:
    """The name of what these JSON values determine."""
    return hashlib.sha256(json.dumps([DOCUMENT.version, *fields]).encode()).hexdigest()


class DocumentFolder:
    """A file's time of change is that of its last use. Other files are never touched.

    It only saves work, so a file that cannot be read or written costs a warning.
    """

    def __init__(self, path: Location, max_gb: float | None = None) -> None:
        if not isinstance(path, str | os.PathLike):
            raise AccelError(f"a folder for documents is given by its path, not as {path!r}")
        max_gb = DEFAULT_GB if max_gb is None else max_gb
        if not isinstance(max_gb, int | float) or not 0 < max_gb < math.inf:
            raise AccelError(f"max_gb must be a number above 0, not {max_gb!r}")
        self.path, self._max_bytes = Path(path).expanduser().resolve(), int(max_gb * 1e9)
        self._room = 0
        with explained(f"cannot make {self.path}", OSError):
            staging.check_writable(self.path)
            self.path.mkdir(0o700, parents=True, exist_ok=True)

    @property
    def nbytes(self) -> int:
        return sum(size for _, size, _ in self._files())

    def use(self, key: str) -> bool:
        """Counts a file as used now, and says whether it is there."""
        with suppress(OSError):
            os.utime(self._file(key), ns=(time.time_ns(),) * 2)
        return os.path.isfile(self._file(key))

    def get(self, key: str) -> Contents | None:
        try:
            return DOCUMENT.read(self._file(key)) if self.use(key) else None
        except AccelError as error:
            if os.path.exists(self._file(key)):
                warn(f"{error}, so its text is read again")
            return None

    def put(self, key: str, contents: Contents) -> None:
        if (needed := sum(x.nbytes for x in contents.tensors.values())) >= self._max_bytes:
            warn(f"a document of {size(needed)} is not kept, since it passes the folder's limit")
            return
        self._make_room(needed)
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            # No fsync: the digest shows what a crash has torn.
            with staging.locked_folder(self.path) as scratch:
                DOCUMENT.dump(staged := scratch / "document", contents)
                staged.chmod(0o600)
                self._room -= staged.stat().st_size
                staged.replace(self._file(key))
        except (OSError, SafetensorError) as error:
            warn(f"a document is not kept: cannot write to {self.path}: {first_line(error)}")
        self.use(key)
        # The file's header was not counted.
        self._make_room(0)

    def _make_room(self, needed: int) -> None:
        if needed <= self._room:
            return
        with suppress(OSError):
            staging.clear_leftovers(self.path)
        files = sorted(self._files())
        held = sum(size for _, size, _ in files)
        self._room = max(needed, int(_ROOM_SHARE * min(held, self._max_bytes)))
        for _, own, path in files:
            if held + self._room <= self._max_bytes:
                break
            with suppress(OSError):
                os.unlink(path)
            held -= own

    def _files(self) -> list[tuple[int, int, str]]:
        """Each one's last use, size and path."""
        found = []
        with suppress(OSError), os.scandir(self.path) as entries:
            for entry in (x for x in entries if _OURS.fullmatch(x.name)):
                with suppress(OSError):
                    found.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        return found

    def _file(self, key: str) -> Path:
        return self.path / f"accel-{key}.safetensors"
