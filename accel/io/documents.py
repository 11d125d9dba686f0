"""The card and licence files beside a checkpoint. Hashes tell which a user has edited."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from accel.errors import AccelError, warn
from accel.io import staging
from accel.io.json_files import read_json
from accel.io.licences import CARD, is_licence_file

# Where a new card goes if the user has a README.
SPARE_CARD = "README.accel.md"
# The field of a manifest that holds the hashes.
FIELD = "documents"


def documents_in(folder: Path) -> set[str]:
    names = staging.names_in(folder)
    return {name for name in names if name in (CARD, SPARE_CARD) or is_licence_file(name)}


def licence_files(folder: Path) -> str:
    """For a report."""
    names = sorted(filter(is_licence_file, staging.names_in(folder)))
    return ", ".join(names) or "no licence file came with the base model"


def users_documents(manifest: Path) -> set[str]:
    """The documents beside a manifest that are not as accel wrote them. They are never replaced."""
    names = documents_in(manifest.parent)
    for name in tuple(names):
        with suppress(AccelError, OSError, KeyError, TypeError):
            if read_json(manifest)[FIELD][name] == _digest((manifest.parent / name).read_bytes()):
                names.remove(name)
    return names


def write_documents(stage: Path, documents: Mapping[str, bytes], manifest: Path) -> dict[str, str]:
    """Stages those that leave the user's own beside the old `manifest` alone, and hashes them."""
    kept, folder, hashes = users_documents(manifest), manifest.parent, {}
    for name, content in documents.items():
        place = SPARE_CARD if name == CARD and CARD in kept else name
        if place not in kept:
            (stage / place).write_bytes(content)
            hashes[place] = _digest(content)
        if (
            name in kept
            and os.path.isfile(folder / name)
            and (folder / name).read_bytes() != content
        ):
            new = f"; the new card is {place}" * (place not in kept)
            warn(f"{folder / name} is yours, so it stays, and may be out of date{new}")
    return hashes


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
