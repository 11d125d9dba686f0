"""Turns `--learn` and its options into a job, or refuses them before a server starts."""

from pathlib import Path

from accel.config.serve import ServeOptions
from accel.errors import AccelError
from accel.io.checkpoint import Checkpoint
from accel.io.drafter_files import DrafterFiles
from accel.runtime.devices import usable_device
from accel.train.online import folder
from accel.train.online.job import DEFAULT_GB, DEFAULT_SHARE, SERVER_SHARE, Job
from drafters.dflash.shape import Shape
from drafters.online.learner import MIN_EXAMPLES
from drafters.online.recording import row_bytes


def resumed(options: ServeOptions, target: Checkpoint) -> DrafterFiles | None:
    """The drafter in the `--learn` folder, which overrides `draft`."""
    if files := folder.find(_folder(options)) if "learn" in options else None:
        files.check_fits(target.config)
        files.warn_of_differences(target)
    return files


def resolve(
    options: ServeOptions,
    target: Checkpoint,
    start: DrafterFiles | None,
    shape: Shape,
    serving_device: str,
) -> Job:
    gb = options.get("learn_gb") or DEFAULT_GB
    least = row_bytes(len(shape.layer_ids), shape.hidden) * MIN_EXAMPLES / (1 - 2 * SERVER_SHARE)
    if gb * 1e9 < least:
        raise AccelError(f"learn_gb={gb:g} is too little; this model needs {1.01e-9 * least:.3g}")
    device = options.get("learn_device") or serving_device
    if device != serving_device:
        usable_device(device)
    folder.lock(_folder(options)).release()
    return Job(
        folder=str(_folder(options)),
        share=DEFAULT_SHARE if (share := options.get("learn_share")) is None else share,
        nbytes=int(gb * 1e9),
        device=device,
        serving_device=serving_device,
        target_name=target.name,
        target_folder=str(target.folder),
        start=str(start.folder) if start else None,
    )


def _folder(options: ServeOptions) -> Path:
    return Path(options["learn"] or "").expanduser().resolve()
