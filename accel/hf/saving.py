"""Stores a loaded model's settings beside the weights that `save_pretrained` has written."""

import logging
from pathlib import Path

from accel.compression.parts import write_bundle
from accel.compression.stages.draft import is_storable
from accel.hf.runtime import Runtime
from accel.io import bundle
from accel.io.checkpoint import MANIFEST, Checkpoint

logger = logging.getLogger(__name__)


def save_settings(runtime: Runtime, folder: Path, variant: str | None) -> None:
    """The folder stays an ordinary checkpoint, and becomes a bundle that is its own base."""
    if variant:
        logger.warning("accel: settings are not saved with a variant, which accel.load never reads")
        return
    if (part := runtime.parts.draft) and not is_storable(part.draft):
        logger.warning("accel: draft=%s is not saved; give it again when loading", part.draft)
    if not (parts := runtime.parts.storable()):
        for name in bundle.settings_files(folder):
            (folder / name).unlink()
        return
    write_bundle(folder, Checkpoint.find(folder), parts, is_private=runtime.is_private)
    logger.warning(
        "accel: the cache and draft settings are in %s. accel.load and accel serve apply them; "
        "from_pretrained reads only the weights.",
        folder / MANIFEST,
    )
