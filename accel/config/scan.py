"""How long sequences choose the keys that they attend to."""

import os
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from accel.config.schema import FOLDER, NONE, Choice, Location, Options, given_for, overridden
from accel.errors import AccelError
from kvcache.sparse.methods import SCANS


class StoredScanOptions(Options, total=False):
    """Key scan."""

    scan: Annotated[str | None, Choice(SCANS, [NONE])]
    """Attend only to the keys that this scan ranks highest."""
    scan_bits: Annotated[int | None, Field(ge=2)]
    """The bits that the scan reads of each key, with its scales (default 64)."""
    # A scan always attends to the sinks and up to 95 recent tokens.
    scan_keys: Annotated[int | None, Field(ge=128)]
    """How many keys each query head attends to (default 512)."""
    scan_from: Annotated[int | None, Field(ge=1)]
    """The length from which attention scans (default: about where that pays on the device)."""


class ScanOptions(StoredScanOptions, total=False):
    """Key scan."""

    scan_dir: Annotated[Location | None, FOLDER]
    """A folder that the scan's store is mapped from, in place of memory."""


@dataclass(frozen=True)
class ScanSettings:
    scan: str = "fathom"
    scan_bits: int = 64
    scan_keys: int = 512
    scan_from: int | None = None
    scan_dir: str | None = None

    @classmethod
    def resolve(
        cls, options: StoredScanOptions, stored: "ScanSettings | None" = None
    ) -> "ScanSettings | None":
        given = given_for(cls, options)
        if given.get("scan", stored.scan if stored else NONE) == NONE:
            if unused := given.keys() - {"scan"}:
                raise AccelError(f"{min(unused)} applies to a scan; choose one with scan")
            return None
        if "scan_dir" in given:
            given["scan_dir"] = os.path.abspath(os.path.expanduser(given["scan_dir"]))
        settings = overridden(stored or cls(), given)
        if settings.scan_from and settings.scan_from < settings.scan_keys:
            raise AccelError(f"scan_from must be at least scan_keys, which is {settings.scan_keys}")
        return settings

    def __str__(self) -> str:
        return f"{self.scan} {self.scan_bits} bits {self.scan_keys} keys"
