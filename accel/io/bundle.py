"""Reads and writes bundles. docs/bundles.md describes the format."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch

from accel.errors import AccelError
from accel.io import documents, public_files, staging, user_cache
from accel.io.checkpoint import BUNDLE_FILES, MANIFEST, Checkpoint
from accel.io.json_files import check_version, read_json, reporting_damage, write_json
from accel.io.packing_config import is_packed
from accel.probe.configs import linear_scaling
from accel.probe.model_spec import ModelSpec
from accel.version import __version__

FORMAT_VERSION = 1
_PACKED_FILE = re.compile(
    r"(generation_)?config\.json|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)

T = TypeVar("T")
# Writes a part's files into a folder, and returns its entry in the manifest.
PartWriter = Callable[[Path], dict[str, Any]]
# Gives the card and licence files, by name, for a written folder and its manifest.
Documenter = Callable[[Path, dict[str, Any]], Mapping[str, bytes]]


@dataclass(frozen=True)
class Bundle:
    """A manifest and its folder. `accel.compression.stages` says what the parts hold."""

    folder: Path
    manifest: dict[str, Any]
    model_spec: ModelSpec
    _parts: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def open(cls, source: str | Path) -> "Bundle":
        folder = Path(source).expanduser()
        if not (path := folder / MANIFEST).is_file():
            is_model = (folder / "config.json").exists()
            what = "a model or a drafter, not a bundle" if is_model else "not a whole bundle"
            raise AccelError(f"{folder} is {what}: it has no {MANIFEST}")
        check_version(manifest := read_json(path), path, FORMAT_VERSION)
        with _reading(folder):
            base = manifest["base"]
            if not manifest["parts"].keys():
                raise ValueError("it has no parts")
            if not all(isinstance(base[key], str) for key in ("id", "fingerprint")):
                raise TypeError("the base model's id and fingerprint must be text")
            spec = ModelSpec.from_geometry(base["geometry"])
        return cls(folder, manifest, spec)

    def part(self, name: str, read: Callable[[dict[str, Any], "Bundle"], T]) -> T | None:
        """The part, parsed by `read` from its manifest entry and cached. None if it is absent."""
        if name in self.manifest["parts"] and name not in self._parts:
            with _reading(self.folder):
                self._parts[name] = read(self.manifest["parts"][name], self)
        return self._parts.get(name)

    def tensors(self, file: str, sha256: str) -> dict[str, torch.Tensor]:
        content = (self.folder / file).read_bytes()
        if hashlib.sha256(content).hexdigest() != sha256:
            raise ValueError(f"{file} is truncated or altered")
        return safetensors.torch.load(content)

    @property
    def is_private(self) -> bool:
        """Whether only its owner may read it. Anything derived from it is then private too."""
        return staging.is_private_file(self.folder / MANIFEST)

    @property
    def has_weights(self) -> bool:
        """Whether it is a packed checkpoint, and so needs no base model."""
        return "packed" in self.manifest["parts"]

    @property
    def is_own_base(self) -> bool:
        """Whether `save_pretrained` wrote it, beside an ordinary checkpoint."""
        return self.manifest["base"].get("path") == "."

    def find_base_config(self, token: Any = None) -> Checkpoint:
        """The model that the bundle was made for, without its weights and unchecked."""
        base = self.manifest["base"]
        if base.get("revision"):
            hub = {"revision": base["revision"], "token": token}
            return Checkpoint.find_config(base["id"], base.get("subfolder") or "", **hub)
        places = [self.folder / (base.get("path") or base["id"]), Path(base["id"])]
        if link := base.get("link"):
            places.insert(0, user_cache.folder("sources") / str(link))
        if found := next((place for place in places if (place / "config.json").exists()), None):
            return Checkpoint.find_config(found.resolve())
        raise AccelError(
            f"the bundle's base model is no longer at {base['id']}; give its place as base"
        )

    def find_base(self, moved_to: str | Path | None = None, token: Any = None) -> Checkpoint:
        """The model that the bundle was made for, checked against the manifest."""
        base = self.manifest["base"]
        if moved_to is None:
            checkpoint = self.find_base_config(token).fetched(token)
        else:
            checkpoint = Checkpoint.find(moved_to, token=token)
        problem = f"the bundle {self.folder} was made for another model ({base['id']})"
        if self.is_own_base:
            problem = f"{self.folder / MANIFEST} is left from an earlier model, and can be deleted"
        made_for, found_now = self.model_spec.geometry(), checkpoint.model_spec.geometry()
        for name in made_for | found_now:
            stored, actual = made_for.get(name, 0), found_now.get(name, 0)
            # Format 1 may hold the context from before a linear scaling.
            scaled = name == "context" and int(stored * linear_scaling(checkpoint.config)) == actual
            if actual != stored and not scaled:
                raise AccelError(
                    f"{problem}: {name} is {stored} there and {actual} in {checkpoint.name}"
                )
        if checkpoint.fingerprint() != base["fingerprint"]:
            raise AccelError(
                f"{problem}: the weights in {checkpoint.name} are not those it was made from"
            )
        return checkpoint


def is_bundle(source: str | Path) -> bool:
    return bool(_bundle_files(Path(source).expanduser()))


def is_compressed(source: str | Path) -> bool:
    """A checkpoint with saved settings is a bundle too, but can be compressed like any other."""
    return is_bundle(source) and not Bundle.open(source).is_own_base


def check_destination(
    folder: Path,
    overwrite: bool,
    own_files: Callable[[Path], set[str]] | None = None,
    kind: str = "a bundle",
) -> None:
    """Checks the output folder before any work is done. Only a bundle is ever replaced.

    Another `kind` of output gives the `own_files` that it may replace.
    """
    staging.clear_leftovers(folder)
    if folder.is_file() or staging.names_in(folder):
        if not (replaceable := (own_files or _own_files)(folder)):
            raise AccelError(f"{folder} exists and is not {kind}; choose another place")
        if not overwrite:
            raise AccelError(
                f"{folder} already holds {kind}; ask to overwrite it, or choose another place"
            )
        # A stray tokenizer or model file would be read as part of the new bundle.
        if others := staging.files_in(folder) - replaceable - documents.documents_in(folder):
            raise AccelError(
                f"{folder} holds more than {kind}, and replacing all of it would delete "
                f"{min(others)}; move that first"
            )
    staging.check_writable(folder)


def settings_files(folder: Path) -> set[str]:
    """The bundle files that `save_pretrained` wrote beside a checkpoint."""
    return _bundle_files(folder) if (folder / MANIFEST).exists() else set()


def _bundle_files(folder: Path) -> set[str]:
    return {path.name for pattern in BUNDLE_FILES for path in folder.glob(pattern)}


def _own_files(folder: Path) -> set[str]:
    """The files of the bundle that `compress` has written there, if any."""
    config = folder / "config.json"
    if not (folder / MANIFEST).exists() or (
        config.exists() and not is_packed(read_json(config).get("quantization_config"))
    ):
        return set()
    present = staging.files_in(folder) - documents.users_documents(folder / MANIFEST)
    with suppress(AccelError, OSError, KeyError, TypeError):
        return present.intersection([MANIFEST, *read_json(folder / MANIFEST)["files"]])
    # Format 1 need not list its files, and a damaged bundle may be replaced too.
    copied = Checkpoint(str(folder), folder).tokenizer_files()
    weights = filter(_PACKED_FILE.fullmatch, present if config.exists() else ())
    return present.intersection(
        [*_bundle_files(folder), *copied, *weights, *documents.documents_in(folder)]
    )


def write(
    folder: Path,
    base: Checkpoint,
    parts: Mapping[str, PartWriter],
    overwrite: bool = False,
    is_private: bool = False,
    document: Documenter | None = None,
) -> None:
    """If `folder` is the base model's own, only the manifest and the parts are written."""
    is_own_base = folder == base.folder

    def replaceable() -> set[str]:
        return settings_files(folder) if is_own_base else _own_files(folder) if overwrite else set()

    manifest: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "written_by": f"accel {__version__}",
        "base": {
            "id": folder.name if is_own_base else base.name,
            "revision": base.revision,
            **({"subfolder": base.subfolder} if base.subfolder else {}),
            "path": None if base.revision else os.path.relpath(base.folder, folder),
            "geometry": base.model_spec.geometry(),
            "fingerprint": base.fingerprint(),
        },
    }
    if "packed" in parts and not base.revision:
        # A whole checkpoint is made to be shared, so it names no path of this machine.
        link = user_cache.link_to(base.folder)
        manifest["base"] |= {"id": base.folder.name, "path": None, "link": link}
    try:
        with staging.staged_folder(folder, replaceable, MANIFEST, is_private) as stage:
            manifest["parts"] = {name: writer(stage) for name, writer in parts.items()}
            public_files.copy(() if is_own_base else base.tokenizer_files(), base.folder, stage)
            if document:
                written = document(stage, manifest)
                manifest[documents.FIELD] = documents.write_documents(
                    stage, written, folder / MANIFEST
                )
            manifest["files"] = sorted(staging.files_in(stage))
            write_json(stage / MANIFEST, manifest)
        if is_private and not is_own_base:
            staging.make_private(folder)
    except OSError as error:
        raise AccelError(f"cannot write {folder}: {error.strerror or error}") from error


def save_tensors(path: Path, tensors: dict[str, torch.Tensor]) -> str:
    """Returns the hash that `Bundle.tensors` checks."""
    content = safetensors.torch.save(tensors)
    path.write_bytes(content)
    return hashlib.sha256(content).hexdigest()


def _reading(folder: Path) -> AbstractContextManager[None]:
    return reporting_damage(f"the bundle {folder}", OSError, safetensors.SafetensorError)
