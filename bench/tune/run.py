"""From a model and limits to a bundle."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from accel.compression.stages.eviction import check_policy
from accel.config.model import MethodOptions
from accel.config.schema import NONE, validate
from accel.errors import AccelError
from accel.io import bundle, staging
from accel.resolve import locate, resolve
from accel.runtime.checks import check_settings
from accel.utils.progress import Progress
from bench.core.candidates import check_length
from bench.core.results import Row, Section
from bench.tune import drafts, text
from bench.tune.mixes import PLAIN
from bench.tune.parts import Parts
from bench.tune.search import Limits, Search
from bench.tune.sweep import sweep

SHORTEST_CONTEXT = 2 * text.SCORED


class Request(NamedTuple):
    """`accel-bench tune --help` explains each field."""

    model: str
    output: Path
    context: int
    data: Sequence[str]
    data_field: str | None
    max_kl: float
    memory: float
    minutes: float
    evict: str | None
    overwrite: bool
    device: torch.device
    sweeps: bool


def tune(request: Request, progress: Progress, note: Callable[[str], None]) -> list[Section]:
    """If nothing helps, no bundle is written, and the last section's `bundle` is None."""
    started, folder = time.monotonic(), request.output.expanduser().resolve()
    bundle.check_destination(folder, request.overwrite)
    base, opened = locate(request.model)
    if (opened and not opened.is_own_base) or base.packing:
        raise AccelError(f"{request.model} is already compressed; tune its base model")
    if (context := max(request.context, SHORTEST_CONTEXT)) > request.context:
        note(f"Shorter contexts leave too little to score, so this is tuned at {context} tokens.")
    check_length(base, context)
    # A scorer that does not fit is refused now, and not after the screening.
    settings = resolve(validate(MethodOptions, {"evict": request.evict}), None)
    check_settings(settings, base.model_spec)
    if settings.eviction:
        check_policy(settings.eviction, base)
    cases = text.split(base.require_tokenizer(), request.data, context, request.data_field)
    if len(cases.held_out) < text.PASSAGES:
        note(f"The text has room for only {len(cases.held_out)} held-out passages.")

    limits = Limits(request.max_kl, request.memory, started + 60 * request.minutes)
    # Packed weights are large, and the usual temporary folder may be in memory.
    with staging.scratch_folder(folder) as work:
        parts = Parts(base, context, work, request.device, progress)
        for reason in parts.left_out:
            note(f"Left out: {reason}")
        search = Search(parts, cases, limits, progress, note)
        winner, swept = search.run(request.evict), list[Row]()
        searched = winner.mix
        if request.sweeps:
            paused = time.monotonic()
            winner, swept = sweep(parts, search, cases.long, winner, progress)
            started += time.monotonic() - paused
        mix, nbytes = winner
        draft, rows = drafts.choose(parts.load(mix), base, cases, limits.memory - nbytes, progress)
        if helps := bool(mix != PLAIN or draft):
            parts.write(mix, draft, folder, request.overwrite)

    if (minutes := (time.monotonic() - started) / 60) > request.minutes:
        note(f"The fewest measurements took {minutes:.1f} minutes, which is over --minutes.")
    chosen = {"mix": str(mix), "draft": draft or NONE, "total_bytes": nbytes, "minutes": minutes}
    short = len(cases.short[0].passage.ids)
    comparisons = search.comparisons
    sections = [
        Section("screening", f"Each choice alone: KL at {short:,} tokens", search.screening),
        Section("races", "Each mix against the plain model and the fastest so far", comparisons),
        Section("confirmation", f"Held-out text at {context:,} tokens", search.confirmations),
        Section("sweep", f"Every other mix against the search's choice, {searched}", swept),
        Section("drafts", "Drafts on that mix, with short prompts", rows),
        Section("choice", "The choice", [chosen | {"bundle": str(folder) if helps else None}]),
    ]
    return [section for section in sections if section.rows]
