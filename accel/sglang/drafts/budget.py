"""How many requests draft at once, and the memory that a drafter takes for them."""

import functools
from typing import NamedTuple

import torch

from accel.probe.model_spec import ModelSpec
from accel.sglang.plan import Plan
from drafters.block_drafter.ahead import PENDING_TOKENS
from drafters.block_drafter.network import MAX_CONTEXT
from drafters.block_drafter.ring import keys_for
from drafters.block_drafter.row_blocks import SLACK
from drafters.dflash.shape import Shape
from drafters.methods.assembly import assemble

# At this many, blocks of four tokens are about as much as an H100 verifies for free.
DEFAULT_REQUESTS = 64
# The share of the free memory that a block drafter may take from the pool.
MEMORY_SHARE = 1 / 8
# The most tokens that a draft model holds for a request.
DRAFT_MODEL_TOKENS = 2048


class Budget(NamedTuple):
    rows: int
    nbytes: int


def most_requests(plan: Plan) -> int:
    return plan.draft_requests or DEFAULT_REQUESTS


def budget(
    plan: Plan, shape: Shape, itemsize: int, requests: int, widest: int, free: int
) -> Budget:
    """For up to `requests` rows, of which one always fits. Blocks have up to `widest` tokens."""
    window = max(min(mask.window or MAX_CONTEXT, MAX_CONTEXT) for mask in shape.layer_masks)
    layers, cell = len(shape.layer_masks), 2 * shape.kv_heads * shape.dim * itemsize
    feature = len(shape.layer_ids) * shape.hidden * itemsize
    if plan.is_cpu:
        # Up to two windows of features wait for a draft, and then join one window of K and V.
        shared, row = 0, 2 * window * feature + (3 * window + shape.block + SLACK) * layers * cell
    else:
        # Pending features are joined in a copy. Attention gathers a layer's cells for up to twice
        # the rows, and the logits have a softmax.
        shared = 2 * PENDING_TOKENS * feature
        row = keys_for(window, shape.block) * (layers + 2) * cell + 2 * widest * feature
        row += 2 * shape.drafts * shape.vocabulary * 4
    if plan.learning:
        # The next drafter loads while the last one serves.
        shared += 2 * _parameters(shape) * itemsize
    rows = max(1, min(requests, (int(MEMORY_SHARE * free) - shared) // row))
    return Budget(rows, shared + rows * row)


def draft_model_budget(plan: Plan, spec: ModelSpec, requests: int, free: int) -> Budget:
    """As `budget`. Its weights are loaded by now, and its pool is copied as it grows."""
    row = 2 * spec.bfloat16_bytes(DRAFT_MODEL_TOKENS) * (2 if plan.is_cpu else 1)
    return rows_budget(row, requests, free)


def rows_budget(row_bytes: int, requests: int, free: int) -> Budget:
    rows = max(1, min(requests, int(MEMORY_SHARE * free) // max(1, row_bytes)))
    return Budget(rows, rows * row_bytes)


@functools.cache
def _parameters(shape: Shape) -> int:
    with torch.device("meta"):
        return sum(weight.numel() for weight in assemble(shape).parameters())
