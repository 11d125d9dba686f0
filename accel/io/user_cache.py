"""accel's folder in the user's cache, for what must stay on this machine."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path


def folder(kind: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "accel", kind)


def name_for(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def link_to(source: Path) -> str:
    """The name of a link in `folder("sources")`. Only the benchmarks miss it if it fails."""
    link = folder("sources") / name_for(source)
    with suppress(OSError):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(source)
    return link.name
