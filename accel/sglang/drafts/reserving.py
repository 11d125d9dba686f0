"""Takes a drafter's memory off SGLang's budget, before any pool is sized."""

import logging
from pathlib import Path
from typing import Any

from sglang.srt.runtime_context import get_schedule, get_spec

from accel.io.checkpoint import Checkpoint
from accel.io.drafter_files import DrafterFiles
from accel.sglang.drafts.budget import budget, draft_model_budget, most_requests, rows_budget
from accel.sglang.plan import Plan
from accel.train.online.loop import fresh_shape
from drafters.dflash.shape import Shape

logger = logging.getLogger(__name__)


def reserve(plan: Plan, free: int, configurator: Any, *args: Any, **kwargs: Any) -> int:
    """A hook. Every rank gives up as much as the first, since their pools must be alike."""
    requests = min(most_requests(plan), get_schedule().max_running_requests or 1 << 30)
    itemsize = 4 if plan.is_cpu else configurator.model_config.dtype.itemsize
    widest = get_spec().speculative_num_draft_tokens
    if plan.self_drafting:
        rows, nbytes = rows_budget(plan.self_drafting.row_bytes, requests, free)
    elif plan.draft_model:
        rows, nbytes = draft_model_budget(plan, plan.draft_model, requests, free)
    else:
        rows, nbytes = budget(plan, _shape(plan), itemsize, requests, widest, free)
    configurator.model.accel_drafter_rows = rows
    others = "; further ones draft without it" if rows < requests else ""
    logger.info("accel: the drafter has %d bytes for %d requests%s", nbytes, rows, others)
    return free - nbytes


def rows_for(model: Any) -> int:
    """How many requests `reserve` has found room for."""
    return getattr(model, "accel_drafter_rows", 0)


def _shape(plan: Plan) -> Shape:
    if plan.drafter:
        return DrafterFiles.find(plan.drafter).shape
    job = plan.learning
    assert job
    return fresh_shape(Checkpoint(job.target_name, Path(job.target_folder)), job.serving_device)
