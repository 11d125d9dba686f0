"""Runs the stages of `compress`: all checks first, then each stage, then one atomic write."""

from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any, cast

from accel.compression.job import Job
from accel.compression.model_card import GIVEN_TEXT, OWN_TEXT
from accel.compression.parts import write_bundle
from accel.compression.stages import STAGES, CompressOptions, kv
from accel.compression.stages.weights import WeightsStage
from accel.compression.weights.workspace import superseding
from accel.config.model import MethodOptions, Settings, hub_options
from accel.data.samples import read_data
from accel.errors import AccelError, warn
from accel.io import bundle
from accel.io.checkpoint import Checkpoint
from accel.probe.anatomy import Anatomy
from accel.runtime import ranks
from accel.runtime.checks import check_documents, check_settings
from accel.runtime.devices import usable_device
from accel.runtime.observed import HostModel
from accel.utils.progress import Progress, silent

# The other ranks wait while the first one calibrates. Torchrun ends them if it dies.
RANKS_WAIT = timedelta(days=7)


def compress(
    model: str | Path,
    output: str | Path,
    options: CompressOptions,
    overwrite: bool,
    load: Callable[[Checkpoint], HostModel],
    load_writer: Callable[[Checkpoint], Any],
    check_layers: Callable[[Anatomy, str], None],
    progress: Progress,
) -> Path:
    if not any(kind.is_asked(options) for kind in STAGES):
        if "kv" in options:
            raise AccelError("kv='exact' compresses nothing, and needs no bundle")
        options["kv"] = "int4"
    stages = [stage for kind in STAGES if (stage := kind(options)).is_asked(options)]
    settings = Settings().overridden(cast(MethodOptions, options), kv.default_transform(options))
    if (data := options.get("data")) and not any(stage.uses_data for stage in stages):
        raise AccelError(f"data would go unused: {stages[-1].label} needs no calibration")
    if bundle.is_compressed(model):
        raise AccelError(f"{model} is already a bundle; compress its base model")
    folder = Path(output).expanduser().resolve()
    bundle.check_destination(folder, overwrite)
    samples = read_data(data, options.get("data_field"))

    checkpoint = Checkpoint.find(model, **hub_options(options))
    if checkpoint.packing:
        raise AccelError(f"{model} is already compressed; compress its base model")
    if bundle.is_bundle(checkpoint.folder):
        warn(f"the settings that {model} was saved with are not taken over; give them as options")
    check_settings(settings, checkpoint.model_spec)
    check_documents(settings)
    if samples:
        checkpoint.require_tokenizer()
    source = Path(data).resolve().name if data else OWN_TEXT
    if data and WeightsStage.is_asked(options):
        # A whole checkpoint is made to be shared.
        source = GIVEN_TEXT
    shared = [stage for stage in stages if stage.uses_ranks]
    with ExitStack() as stack:
        rank = 0
        if shared:
            group = ranks.joined(options.get("device"), folder, RANKS_WAIT)
            rank, _, options["device"] = stack.enter_context(group)
        device, shown = usable_device(options.get("device")), silent if rank else progress
        given = (checkpoint, settings, samples, source, load, shown, folder, device)
        job = Job(*given, load_writer, check_layers)
        stack.enter_context(job.resources)
        for stage in shared if rank else stages:
            stage.check(job)
        if rank:
            for stage in shared:
                stage.assist(job)
            return folder
        parts = [stage.run(job) for stage in stages]
        job.unload()
        with superseding(folder):
            write_bundle(folder, checkpoint, parts, overwrite, bool(data), options.get("token"))
    return folder
