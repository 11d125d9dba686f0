"""Stores a loaded model's settings beside the weights that `save_pretrained` has written."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from accel import options
from accel.hf.runtime import Runtime
from accel.io import bundle, staging
from accel.io.checkpoint import MANIFEST, Checkpoint

logger = logging.getLogger(__name__)


def save_settings(runtime: Runtime, folder: Path, variant: str | None) -> None:
    """The folder stays an ordinary checkpoint, and becomes a bundle that is its own base."""
    if variant:
        logger.warning("accel: settings are not saved with a variant, which accel.load never reads")
        return
    draft = runtime.draft if runtime.draft in (options.LOOKUP, options.AUTO) else None
    if runtime.draft and not draft:
        logger.warning("accel: draft=%s is not saved; give it again when loading", runtime.draft)
    if runtime.settings.kv == options.EXACT and not (runtime.eviction or runtime.scan or draft):
        for name in bundle.settings_files(folder):
            (folder / name).unlink()
        return

    source = runtime.bundle
    stored: dict[str, Any] = source.manifest["parts"] if source else {}
    transforms = source.transforms if source and runtime.settings.is_calibrated else []
    eviction = scan = None
    if own := runtime.eviction:
        is_stored = source and source.eviction and source.eviction.evict == own.settings.evict
        training = stored["evict"].get("training") if is_stored else None
        eviction = {"settings": asdict(own.settings), "training": training}, own.policy
    if runtime.scan and runtime.scan_settings:
        settings = asdict(runtime.scan_settings) | {"scan_dir": None}
        calibration = stored.get("scan", {}).get("calibration")
        scan = {"settings": settings, "calibration": calibration}, runtime.scan.bases
    bundle.write(
        folder,
        Checkpoint.find(folder),
        runtime.settings,
        transforms,
        stored["kv"].get("calibration") if transforms else None,
        eviction=eviction,
        scan=scan,
        draft=draft,
        probe=runtime.probe,
        is_private=bool(source and staging.is_private_file(source.folder / MANIFEST))
        or bool(own and own.is_private),
    )
    logger.warning(
        "accel: the cache and draft settings are in %s. accel.load and accel serve apply them; "
        "from_pretrained reads only the weights.",
        folder / MANIFEST,
    )
