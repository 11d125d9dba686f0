"""Reads and writes bundles. docs/bundles.md describes the format."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch

import accel
from accel.errors import AccelError
from accel.io import scorer_files, staging
from accel.io.checkpoint import BUNDLE_FILES, KV_FILE, MANIFEST, SCAN_FILE, SCORER_FILE, Checkpoint
from accel.io.json_files import check_version, read_json
from accel.io.model_spec import ModelSpec, linear_scaling
from accel.io.packing_config import is_packed
from accel.options import (
    AUTO,
    BASELINES,
    EXACT,
    LOOKUP,
    NONE,
    SCORERS,
    EvictOptions,
    EvictSettings,
    KVOptions,
    KVSettings,
    ScanOptions,
    ScanSettings,
)
from accel.runtime import scanning
from accel.runtime.kv_specs import warn_if_poor
from kvcache.eviction.policy import Policy
from kvcache.quantization.basis import Basis, Transform
from kvcache.sparse.basis import KeyBasis

FORMAT_VERSION = 1
PARTS = ("kv", "packed", "evict", "scan", "draft")
_SIDES = ("keys", "values")
_PACKED_FILE = re.compile(
    r"(generation_)?config\.json|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)

Draft = TypeVar("Draft", bound=str | Path)


@dataclass(frozen=True)
class Bundle:
    """An opened bundle. `transforms` is empty if its cache format needs no calibration."""

    folder: Path
    manifest: dict[str, Any]
    model_spec: ModelSpec
    settings: KVSettings
    transforms: list[Transform]
    eviction: EvictSettings | None = None
    scorer: Policy | None = None
    scan: ScanSettings | None = None
    scan_bases: Sequence[KeyBasis] = ()
    draft: str | None = None
    probe: list[int] | None = None

    @classmethod
    def open(cls, source: str | Path) -> "Bundle":
        folder = Path(source).expanduser()
        manifest = _read_manifest(folder / MANIFEST)
        try:
            base, parts = manifest["base"], manifest["parts"]
            part = parts.get("kv", {"settings": {}}) if parts else parts["kv"]
            if not all(isinstance(base[key], str) for key in ("id", "fingerprint")):
                raise TypeError("the base model's id and fingerprint must be text")
            model_spec = ModelSpec(
                **base["geometry"] | {"windows": tuple(base["geometry"]["windows"])}
            )
            if type(model_spec.context) is not int:
                raise TypeError("the context must be a whole number")
            settings = KVOptions(**part["settings"]).resolve()
            transforms = (
                _read_transforms(folder, part, model_spec) if settings.is_calibrated else []
            )
            eviction = _read_eviction(folder, parts["evict"]) if "evict" in parts else (None, None)
            scan, bases = (
                _read_scan(folder, parts["scan"], model_spec) if "scan" in parts else (None, ())
            )
            draft = _read_draft(parts["draft"]) if "draft" in parts else None
            probe = [int(token) for token in part.get("probe", ())] or None
        except KeyError as error:
            raise AccelError(f"the bundle {folder} is damaged: it lacks {error}") from error
        except (
            TypeError,
            ValueError,
            AttributeError,
            OSError,
            safetensors.SafetensorError,
        ) as error:
            raise AccelError(f"the bundle {folder} is damaged: {error}") from error
        return cls(
            folder, manifest, model_spec, settings, transforms, *eviction, scan, bases, draft, probe
        )

    @property
    def is_whole(self) -> bool:
        """Whether it is a packed checkpoint, and so needs no base model."""
        return "packed" in self.manifest["parts"]

    @property
    def is_own_base(self) -> bool:
        """Whether `save_pretrained` wrote it, beside an ordinary checkpoint."""
        return self.manifest["base"].get("path") == "."

    def find_base(self, moved_to: str | Path | None = None) -> Checkpoint:
        """The model that the bundle was made for, checked against the manifest."""
        base = self.manifest["base"]
        if moved_to is not None:
            checkpoint = Checkpoint.find(moved_to)
        elif base.get("revision"):
            checkpoint = Checkpoint.find(base["id"], base["revision"])
        else:
            places = (self.folder / (base.get("path") or base["id"]), Path(base["id"]))
            found = next((place for place in places if (place / "config.json").exists()), None)
            if found is None:
                raise AccelError(
                    f"the bundle's base model is no longer at {base['id']}; give its place as base"
                )
            checkpoint = Checkpoint.find(found)

        problem = f"the bundle {self.folder} was made for another model ({base['id']})"
        if self.is_own_base:
            problem = f"{self.folder / MANIFEST} is left from an earlier model, and can be deleted"
        for field in fields(ModelSpec):
            stored, actual = (
                getattr(g, field.name) for g in (self.model_spec, checkpoint.model_spec)
            )
            # Format 1 may hold the context from before a linear scaling.
            scaled = (
                int(stored * linear_scaling(checkpoint.config))
                if field.name == "context"
                else stored
            )
            if actual not in (stored, scaled):
                raise AccelError(
                    f"{problem}: {field.name} is {stored} there and {actual} in {checkpoint.name}"
                )
        if checkpoint.fingerprint() != base["fingerprint"]:
            raise AccelError(
                f"{problem}: the weights in {checkpoint.name} are not those it was made from"
            )
        return checkpoint


def is_bundle(source: str | Path) -> bool:
    folder = Path(source).expanduser()
    return any((folder / name).exists() for name in BUNDLE_FILES)


def is_compressed(source: str | Path) -> bool:
    """A checkpoint with saved settings is a bundle too, but can be compressed like any other."""
    return is_bundle(source) and not Bundle.open(source).is_own_base


def locate(
    source: str | Path, base: str | Path | None = None, revision: str | None = None
) -> tuple[Checkpoint, Bundle | None]:
    """The checkpoint behind a hub id, a model's folder or a bundle, and the bundle if it is one."""
    bundle = Bundle.open(source) if is_bundle(source) else None
    if bundle and not bundle.is_whole:
        return bundle.find_base(base), bundle
    if base is not None:
        raise AccelError(f"base applies to bundles without weights, and {source} is not one")
    checkpoint = Checkpoint.find(source, revision)
    if bundle and not checkpoint.packing:
        raise AccelError(f"the bundle {source} is damaged: its config.json is not a packed model's")
    if not bundle and is_bundle(checkpoint.folder):
        bundle = Bundle.open(checkpoint.folder)
        if not checkpoint.packing:
            bundle.find_base(checkpoint.folder)
    return checkpoint, bundle


def resolve(chosen: KVOptions, opened: Bundle | None, model: str) -> KVSettings:
    """The settings to run a model with, which must not need a calibration that is not there."""
    settings = chosen.resolve(opened.settings if opened else None)
    if settings.is_calibrated and (
        not opened or opened.settings.kv_transform != settings.kv_transform
    ):
        raise AccelError(
            f"the {settings.kv_transform} transform needs calibration; make a bundle with: "
            f"accel compress {model} -o DIR --kv {settings.kv} "
            f"--kv-transform {settings.kv_transform}"
        )
    warn_if_poor(settings)
    return settings


def resolve_draft(chosen: Draft | None, opened: Bundle | None) -> Draft | str | None:
    draft = chosen or (opened.draft if opened else None)
    return None if draft == NONE else draft


def check_destination(folder: Path, overwrite: bool) -> None:
    """Refuses before the work is done. Only a bundle is ever replaced."""
    staging.clear_leftovers(folder)
    if folder.is_file() or staging.names_in(folder):
        if not (own := _own_files(folder)):
            raise AccelError(f"{folder} exists and is not a bundle; choose another place")
        if not overwrite:
            raise AccelError(
                f"{folder} already holds a bundle; ask to overwrite it, or choose another place"
            )
        # It could be a tokenizer's or a model's, and would then count as the new bundle's.
        if foreign := staging.files_in(folder) - own:
            raise AccelError(
                f"{folder} holds more than a bundle, and replacing all of it would delete "
                f"{min(foreign)}; move that first"
            )
    staging.check_writable(folder)


def settings_files(folder: Path) -> set[str]:
    """Those of a bundle that is its own base."""
    return staging.names_in(folder).intersection(
        BUNDLE_FILES if (folder / MANIFEST).exists() else ()
    )


def _own_files(folder: Path) -> set[str]:
    """The files of the bundle that `compress` has written there, if any."""
    config = folder / "config.json"
    if not (folder / MANIFEST).exists() or (
        config.exists() and not is_packed(read_json(config).get("quantization_config"))
    ):
        return set()
    present = staging.files_in(folder)
    with suppress(AccelError, OSError, KeyError, TypeError):
        return present.intersection([MANIFEST, *read_json(folder / MANIFEST)["files"]])
    # Format 1 need not list its files, and a damaged bundle may be replaced too.
    copied = Checkpoint(str(folder), folder).tokenizer_files()
    weights = filter(_PACKED_FILE.fullmatch, present if config.exists() else ())
    return present.intersection([*BUNDLE_FILES, *copied, *weights])


def write(
    folder: Path,
    base: Checkpoint,
    settings: KVSettings,
    transforms: Sequence[Transform],
    calibration: dict[str, Any] | None,
    pack: Callable[[Path], dict[str, Any]] | None = None,
    overwrite: bool = False,
    eviction: tuple[dict[str, Any], Policy] | None = None,
    scan: tuple[dict[str, Any], Sequence[KeyBasis]] | None = None,
    draft: str | None = None,
    is_private: bool = False,
    probe: list[int] | None = None,
) -> None:
    """`pack` writes a packed checkpoint into a folder, and returns its part of the manifest.

    `eviction` is that part of the manifest, and the policy. `scan` is likewise. If `folder` is the
    base model's own, only the settings are written. What derives from a user's text `is_private`.
    `probe` has the ids that uncalibrated means are taken from.
    """
    is_own_base = folder == base.folder

    def replaceable() -> set[str]:
        return settings_files(folder) if is_own_base else _own_files(folder) if overwrite else set()

    part: dict[str, Any] = {"settings": asdict(settings), "calibration": calibration}
    part |= {"probe": probe} if probe else {}
    parts = {} if settings.kv == EXACT else {"kv": part}
    parts |= {"draft": {"settings": {"draft": draft}}} if draft else {}
    manifest: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "written_by": f"accel {accel.__version__}",
        "base": {
            "id": folder.name if is_own_base else base.name,
            "revision": base.revision,
            "path": None if base.revision else os.path.relpath(base.folder, folder),
            "geometry": asdict(base.model_spec),
            "fingerprint": base.fingerprint(),
        },
        "parts": parts,
    }
    try:
        with staging.staged_folder(folder, replaceable, MANIFEST, is_private) as stage:
            if pack:
                parts["packed"] = pack(stage)
            if transforms:
                part["sha256"] = _save(stage / KV_FILE, _tensors_of(transforms))
            if eviction:
                parts["evict"], policy = eviction
                if policy.weights:
                    parts["evict"]["sha256"] = _save(
                        stage / SCORER_FILE, scorer_files.tensors_of(policy)
                    )
            if scan:
                parts["scan"], bases = dict(scan[0]), scan[1]
                if bases:
                    parts["scan"]["sha256"] = _save(stage / SCAN_FILE, scanning.tensors_of(bases))
            for name in () if is_own_base else base.tokenizer_files():
                (stage / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(base.folder / name, stage / name)
            manifest["files"] = sorted(staging.files_in(stage))
            (stage / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
        if is_private and not is_own_base:
            staging.make_private(folder)
    except OSError as error:
        raise AccelError(f"cannot write {folder}: {error.strerror or error}") from error


def _read_manifest(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise AccelError(f"{path.parent} is not a whole bundle: it has no {MANIFEST}")
    check_version(manifest := read_json(path), path, FORMAT_VERSION)
    if isinstance(parts := manifest.get("parts"), dict) and (unknown := set(parts) - set(PARTS)):
        raise AccelError(
            f"{path} has a part {min(unknown)!r} that this accel does not know; upgrade accel-llm"
        )
    return manifest


def _save(path: Path, tensors: dict[str, torch.Tensor]) -> str:
    content = safetensors.torch.save(tensors)
    path.write_bytes(content)
    return hashlib.sha256(content).hexdigest()


def _load(path: Path, sha256: str) -> dict[str, torch.Tensor]:
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != sha256:
        raise ValueError(f"{path.name} is truncated or altered")
    return safetensors.torch.load(content)


def _read_eviction(
    folder: Path, part: dict[str, Any]
) -> tuple[EvictSettings | None, Policy | None]:
    stored = EvictSettings(**part["settings"])
    if stored.evict not in (*SCORERS, *BASELINES):
        raise ValueError(f"the policy {stored.evict!r} may need a newer accel")
    windows = KVOptions(sinks=stored.sinks, recent=stored.recent)
    chosen = EvictOptions(stored.evict, stored.keep, stored.kv_budget)
    settings = chosen.resolve(None, windows.sinks, windows.recent)
    if stored.evict in BASELINES:
        return settings, None
    return settings, scorer_files.from_tensors(
        stored.evict, _load(folder / SCORER_FILE, part["sha256"])
    )


def _read_scan(
    folder: Path, part: dict[str, Any], model_spec: ModelSpec
) -> tuple[ScanSettings | None, list[KeyBasis]]:
    # A bundle must not choose where on the user's disk anything is written.
    settings = ScanOptions(**part["settings"] | {"scan_dir": None}).resolve(None)
    if "sha256" not in part:
        return settings, []
    return settings, scanning.bases_from(_load(folder / SCAN_FILE, part["sha256"]), model_spec)


def _read_draft(part: dict[str, Any]) -> str:
    # A bundle must not choose what is downloaded, or read from elsewhere on the disk.
    if (draft := part["settings"]["draft"]) not in (LOOKUP, AUTO):
        raise ValueError(f"the draft {draft!r} may need a newer accel")
    return str(draft)


def _tensors_of(transforms: Sequence[Transform]) -> dict[str, torch.Tensor]:
    tensors = {
        f"layers.{index}.{side}.{name}": tensor.cpu().clone()
        for index, transform in enumerate(transforms)
        for side in _SIDES
        for name, tensor in getattr(transform, side).tensors().items()
    }
    return tensors | {"sensitivity": torch.tensor([t.sensitivity for t in transforms])}


def _read_transforms(folder: Path, part: dict[str, Any], model_spec: ModelSpec) -> list[Transform]:
    tensors = _load(folder / KV_FILE, part["sha256"])
    heads, dim = model_spec.kv_heads, model_spec.head_dim
    squares = [(1, dim, dim), (heads, dim, dim)]
    shapes: dict[str, Sequence[tuple[int, ...]]] = {
        "mean": [(heads, dim)],
        "encode": squares,
        "decode": squares,
        "sensitivity": [(model_spec.layers,)],
    }
    for name, tensor in tensors.items():
        if (
            tensor.shape not in shapes.get(name.rpartition(".")[2], [])
            or not tensor.isfinite().all()
        ):
            raise ValueError(f"{name} does not fit the geometry in {MANIFEST}, or is not finite")

    def basis(prefix: str) -> Basis:
        mean, decode = tensors.get(f"{prefix}.mean"), tensors.get(f"{prefix}.decode")
        return Basis.of(mean, tensors[f"{prefix}.encode"], decode)

    return [
        Transform(basis(f"layers.{index}.keys"), basis(f"layers.{index}.values"), sensitivity)
        for index, sensitivity in enumerate(tensors["sensitivity"].tolist())
    ]
