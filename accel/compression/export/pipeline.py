"""Runs `export`: all checks first, then one atomic write."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from accel.compression.export.configs import write_configs
from accel.compression.export.plan import Plan, check_exportable
from accel.compression.export.tensors import Exporter
from accel.compression.model_card import PART_LABELS, Exported, documents_for, hub_id_of
from accel.compression.stage import Report
from accel.config.export import ENGINES, ExportOptions
from accel.config.model import hub_options
from accel.errors import AccelError, warn
from accel.io import bundle, documents, shards, staging
from accel.io.checkpoint import MANIFEST, Checkpoint
from accel.io.json_files import read_json, write_json
from accel.io.licences import Licence, fetch_licence, licence_of
from accel.utils.progress import Progress
from accel.utils.units import size
from accel.version import __version__

# Not accel.json, which would make the folder a bundle.
RECORD, FORMAT_VERSION = "accel-export.json", 1


def export(
    source: str | Path,
    output: str | Path,
    options: ExportOptions,
    overwrite: bool,
    progress: Progress,
) -> Path:
    folder = Path(output).expanduser().resolve()
    bundle.check_destination(folder, overwrite, _own_files, "an export")
    checkpoint = _find(source, options)
    if folder.is_relative_to(checkpoint.folder):
        raise AccelError(f"{folder} is inside the checkpoint to export; choose another place")
    plan = Plan(checkpoint, (engine,) if (engine := options.get("engine")) else ENGINES)
    has_manifest = (checkpoint.folder / MANIFEST).exists()
    manifest = bundle.Bundle.open(checkpoint.folder).manifest if has_manifest else {}
    exporter = Exporter(checkpoint, plan, progress)
    licence = _licence(checkpoint, manifest, options.get("token"))
    for note in plan.notes:
        warn(note)
    if dropped := [PART_LABELS.get(x, x) for x in manifest.get("parts", ()) if x != "packed"]:
        warn(f"an export has only weights, and drops the settings for {' and '.join(dropped)}")
    plan.packing.warn_if_ruined([plan.packing.setting])

    marks = (checkpoint.folder / name for name in (MANIFEST, "config.json"))
    is_private = not checkpoint.revision and any(map(staging.is_private_file, marks))
    dtype = str(plan.dtype).removeprefix("torch.")
    exported = Exported(plan.counts, dtype, bool(plan.schemes), plan.engines)
    record: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "written_by": f"accel {__version__}",
    }
    try:
        with staging.staged_folder(
            folder, lambda: _own_files(folder) if overwrite else (), RECORD, is_private
        ) as stage:
            shards.write(stage, exporter)
            if exporter.rounded:
                warn(f"the smallest scales were rounded, in {exporter.rounded:,} groups of weights")
            write_configs(stage, checkpoint, plan, exporter.dense_modules)
            written = documents_for(stage, manifest, plan.packing, licence, exported)
            record[documents.FIELD] = documents.write_documents(stage, written, folder / RECORD)
            record |= {"engines": plan.engines, "layers": plan.counts}
            write_json(stage / RECORD, record | {"files": sorted(staging.files_in(stage))})
        if is_private:
            staging.make_private(folder)
    except OSError as error:
        raise AccelError(f"cannot write {folder}: {error.strerror or error}") from error
    return folder


def report(folder: Path) -> Report:
    record = read_json(folder / RECORD)
    total = sum((folder / name).stat().st_size for name in record["files"])
    yield "Export", f"{folder} ({size(total)})"
    yield "Matrices", ", ".join(f"{count} in {kind}" for kind, count in record["layers"].items())
    yield "For", ", ".join(record["engines"])
    yield "Licence", documents.licence_files(folder)


def _find(source: str | Path, options: ExportOptions) -> Checkpoint:
    """Refuses what cannot be exported before it fetches the weights."""
    local = Path(source, options.get("subfolder") or "").expanduser()
    if bundle.is_bundle(local) and not (local / "config.json").exists():
        raise AccelError(
            f"{source} has no packed layers to export; compress its base model with weights='int4'"
        )
    check_exportable(checkpoint := Checkpoint.find_config(source, **hub_options(options)))
    return checkpoint.fetched(options.get("token"))


def _licence(checkpoint: Checkpoint, manifest: dict[str, Any], token: Any) -> Licence:
    """The bundle's own, or the base model's if it has none."""
    licence, base = licence_of(checkpoint, token), hub_id_of(manifest)
    if licence.fields or licence.files or not base:
        return licence
    subfolder = str(manifest["base"].get("subfolder") or "")
    return fetch_licence(base, manifest["base"]["revision"], subfolder, token)


def _own_files(folder: Path) -> set[str]:
    with suppress(AccelError, OSError, KeyError, TypeError):
        listed = staging.files_in(folder).intersection(read_json(folder / RECORD)["files"])
        return listed - documents.users_documents(folder / RECORD) | {RECORD}
    return set()
