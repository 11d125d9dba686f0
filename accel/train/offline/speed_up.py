"""Times the exported drafter on held-out prompts, against the same model without it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from accel.config.draft import NGRAM
from accel.config.model import Settings
from accel.hf.adapters import apply_adapter
from accel.hf.drafting import self_source, sources_for
from accel.hf.model import runtime_of, stats
from accel.hf.self_drafts.finding import find_self_drafts
from accel.io.adapter_files import find_adapter
from accel.io.checkpoint import Checkpoint
from accel.io.drafter_files import DrafterFiles
from accel.utils.progress import Progress
from drafters.control.estimates import Estimates

PROMPTS = 6
PLAIN = "plain"


class Result(NamedTuple):
    """`speed_ups` has one ratio for each prompt."""

    tokens_per_second: float
    tokens_per_pass: float
    speed_ups: list[float]
    is_identical: bool


Comparison = dict[str, Result]


def measure(
    model: Any,
    target: Checkpoint,
    folder: Path,
    prompts: Sequence[list[int]],
    tokens: int,
    progress: Progress,
) -> Comparison:
    """Run every variant on each prompt, in alternating order. Prefill is not timed."""
    runtime = runtime_of(model)
    if found := find_self_drafts(Settings(draft=str(folder)), target):
        if found.files and found.files.has_adapter:
            apply_adapter(model, find_adapter(str(folder), None))
        sources = sources_for(None, model, NGRAM) | self_source(found, model)
    else:
        sources = sources_for(DrafterFiles.find(folder), model, NGRAM)
    variants = {
        PLAIN: {},
        "lookup": sources_for(None, model),
        NGRAM: sources_for(None, model, NGRAM),
        f"drafter and {NGRAM}": sources,
    }
    estimates = {name: Estimates() for name in variants}
    runs: dict[str, list[tuple[Any, list[int]]]] = {name: [] for name in variants}
    chosen = prompts[:: max(1, len(prompts) // PROMPTS)][:PROMPTS]
    for index, prompt in enumerate(chosen):
        ids = torch.tensor([prompt], device=model.device)
        options = {"max_new_tokens": tokens, "do_sample": False}
        for name in list(variants)[:: -1 if index % 2 else 1]:
            runtime.sources, runtime.estimates = variants[name], estimates[name]
            out = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
            runs[name].append((stats(model), out[0].tolist()))
        progress("Timing", index + 1, len(chosen))

    def result(measured: list[tuple[Any, list[int]]]) -> Result:
        pairs = list(zip(runs[PLAIN], measured, strict=True))
        written = sum(done.new_tokens - 1 for done, _ in measured)
        return Result(
            written / sum(done.decode_seconds for done, _ in measured),
            written / max(1, sum(done.target_passes - 1 for done, _ in measured)),
            [plain.decode_seconds / done.decode_seconds for (plain, _), (done, _) in pairs],
            all(expected == actual for (_, expected), (_, actual) in pairs),
        )

    return {name: result(measured) for name, measured in runs.items()}
