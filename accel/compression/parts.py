"""Opens, writes and describes a bundle with all of its parts."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from accel.compression.model_card import documents_for
from accel.compression.stage import Part, Report
from accel.compression.stages import part_types
from accel.compression.stages.weights import WeightsPart
from accel.errors import AccelError
from accel.io import bundle as bundles
from accel.io.bundle import Bundle
from accel.io.checkpoint import MANIFEST, Checkpoint
from accel.io.documents import licence_files
from accel.io.licences import licence_of
from accel.utils.units import size


def open_bundle(source: str | Path) -> Bundle:
    """Reads every part, so that damage shows at once."""
    bundle = Bundle.open(source)
    if unknown := bundle.manifest["parts"].keys() - {kind.name for kind in part_types()}:
        raise AccelError(
            f"{bundle.folder / MANIFEST} has a part {min(unknown)!r} that this accel does not "
            "know; upgrade accel-llm"
        )
    for kind in part_types():
        kind.of(bundle)
    return bundle


def write_bundle(
    folder: Path,
    base: Checkpoint,
    parts: Iterable[Part],
    overwrite: bool = False,
    is_private: bool = False,
    token: Any = None,
) -> None:
    """Packed weights get a model card, and the licence of `base`, which `token` may fetch."""

    def document(stage: Path, manifest: dict[str, Any]) -> dict[str, bytes]:
        packing = Checkpoint("", stage).packing
        assert packing
        return documents_for(stage, manifest, packing, licence_of(base, token))

    named = {part.name: part for part in parts}
    is_private = is_private or any(part.is_private for part in named.values())
    writers = {name: part.write for name, part in named.items()}
    documenter = document if WeightsPart.name in named else None
    bundles.write(folder, base, writers, overwrite, is_private, documenter)


def describe(bundle: Bundle) -> dict[str, Any]:
    """What `accel inspect --json` prints. It needs no base model."""
    described = {
        "folder": str(bundle.folder),
        "format_version": bundle.manifest["format_version"],
        "base": bundle.manifest["base"],
        "file_bytes": sum(path.stat().st_size for path in bundle.folder.iterdir()),
    }
    for kind in part_types():
        described |= kind.describe(bundle)
    return described


def report(described: dict[str, Any]) -> Report:
    base, version = described["base"], described["format_version"]
    yield "Bundle", f"{described['folder']} (format {version}, {size(described['file_bytes'])})"
    revision = f" at {base['revision'][:12]}" if base.get("revision") else ""
    yield "Base model", base["id"] + revision
    if described["packed"]:
        yield "Licence", licence_files(Path(described["folder"]))
    for kind in part_types():
        yield from kind.report(described)
