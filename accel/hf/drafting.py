"""Loads a drafter for a model, as a draft source or as a scorer."""

from functools import partial
from typing import Any

import numpy as np

from accel.errors import AccelError
from accel.hf.graphs.drafter import DraftGraphs
from accel.hf.own_layers import layers_of
from accel.hf.runtime import runtime_of, tables_of
from accel.hf.self_drafts.finding import SelfDrafts
from accel.hf.target_kv import target_kv_after
from accel.io.drafter_files import DrafterFiles
from accel.runtime import draft_sources
from drafters.base import Source
from drafters.dflash.shape import Tables
from drafters.self_drafting.target import Target
from drafters.train.scoring import DraftScorer, Scorer


def sources_for(
    files: DrafterFiles | None,
    model: Any,
    draft: str | None = None,
    table: np.ndarray | None = None,
    is_shared: bool = False,
) -> dict[str, Source]:
    """As `draft_sources.sources`, with the block drafter in `files`."""
    drafter = None
    if files:
        target_kv = target_kv_after(model, files.shape.layer_ids)
        drafter = draft_sources.load_drafter(files, *tables_of(model), target_kv)
        if drafter.device.type == "cuda":
            drafter.new_runner = partial(DraftGraphs, runtime_of(model))
    return draft_sources.sources(draft, drafter, table, is_shared)


def self_source(found: SelfDrafts, model: Any) -> dict[str, Source]:
    """To go after the other sources."""
    runtime = runtime_of(model)
    with found.loading():
        if found.borrows_pages and runtime.is_split:
            raise AccelError("it does not go with a device_map over several devices")
        target = Target(
            Tables(*tables_of(model)), layers_of(model, "it") if found.needs_layers else None
        )
        new_runner = partial(DraftGraphs, runtime) if runtime.graphs else None
        return {draft_sources.DRAFTER: found.build(target, new_runner)}
    return {}


def self_scorer(found: SelfDrafts, model: Any) -> Scorer:
    """For a drafter that accel has trained."""
    assert found.files
    drafter, ids = found.files.load(model.device)
    layers = layers_of(model, found.name) if found.needs_layers else None
    target = Target(Tables(*tables_of(model), ids), layers)
    return drafter.float().to(model.device).objective(target)


def scorer_for(files: DrafterFiles, model: Any) -> DraftScorer:
    network, tables = files.load(*tables_of(model))
    tables = tables._replace(target_kv=target_kv_after(model, files.shape.layer_ids))
    return DraftScorer(network.float().to(model.device), tables)
