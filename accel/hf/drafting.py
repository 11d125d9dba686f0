"""Loads a drafter for a model, as a draft source or as a scorer."""

from functools import partial
from typing import Any

import numpy as np

from accel.hf.graphs.drafter import DraftGraphs
from accel.hf.model import tables_of
from accel.hf.runtime import runtime_of
from accel.hf.target_kv import target_kv_after
from accel.io.drafter_files import DrafterFiles
from accel.runtime import draft_sources
from drafters.base import Source
from drafters.train.scoring import DraftScorer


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


def scorer_for(files: DrafterFiles, model: Any) -> DraftScorer:
    network, tables = files.load(*tables_of(model))
    tables = tables._replace(target_kv=target_kv_after(model, files.shape.layer_ids))
    return DraftScorer(network.float().to(model.device), tables)
