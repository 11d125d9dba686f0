"""Joins a drafter's files to a loaded model."""

from typing import Any

from accel import draft_sources
from accel.drafter_files import DrafterFiles
from accel.hf.cached_sides import cached_after
from accel.hf.model import tables_of
from drafters.interface import Source
from drafters.training.scoring import Scorer


def sources_for(files: DrafterFiles | None, model: Any) -> dict[str, Source]:
    cached = cached_after(model, files.shape.layer_ids) if files else None
    return draft_sources.sources(files, *tables_of(model), cached=cached)


def scorer_for(files: DrafterFiles, model: Any) -> Scorer:
    network, tables = files.load(*tables_of(model))
    tables = tables._replace(cached=cached_after(model, files.shape.layer_ids))
    return Scorer(network.float().to(model.device), tables)
