"""What a distillation has memory for."""

import math
import os

import torch

from accel.compression.weights.dense_checkpoint import DenseCheckpoint
from accel.compression.weights.recipe import Recipe
from accel.errors import AccelError, warn
from accel.utils.units import size
from kvcache.sparse.memory import free_memory
from quant.methods import WEIGHT_FORMATS

SCALES, WEIGHTS = "scales", "weights"
# A trained value is float32, and so are its gradient and Adam's two moments. A scale also has its
# stored value, and what autograd keeps of its rounding.
WEIGHT_BYTES, SCALE_BYTES = 16, 32
# No format has more than one scale or offset for so many weights, but NVFP4 with its own group.
SCALE_EVERY = 32
# The share of the free memory that the student may take. Activations need the rest.
STUDENT_SHARE = 0.7
# The backward pass needs up to this many values for each that a product reads or writes.
KEPT_VALUES = 3


def needs(source: DenseCheckpoint, recipe: Recipe) -> dict[str, float]:
    """About the bytes of the student and its optimizer, in each mode."""
    kind = WEIGHT_FORMATS[recipe.weights] if recipe.weights else None
    dense = source.matrix(source.head).dtype.itemsize
    weights = sum(math.prod(source.shape(name)) for name in source.linears)
    if not source.checkpoint.anatomy.experts:
        weights = round(weights * (recipe.low_rank or 1))
    tables = {source.head, *source.tables, *[source.embedding] * (not source.is_tied)}
    held = sum(math.prod(source.shape(name)) for name in tables) * (1 if kind else dense)
    code = (0.5 if (kind.bits or recipe.max_weight_bits or 8) <= 4 else 1) if kind else dense
    scales = weights / min(SCALE_EVERY, kind.group if kind else SCALE_EVERY)
    least = held + code * weights + SCALE_BYTES * scales
    return {SCALES: least, WEIGHTS: least + WEIGHT_BYTES * weights}


def free_bytes(device: torch.device) -> float:
    """For this process. The processes on a machine share its CPU's memory."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return free_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def fitting_mode(asked: str | None, needs: dict[str, float], free: float) -> str:
    """The mode that was asked for, or else the best that fits. `needs` has each one's bytes."""
    fitting = [mode for mode in (WEIGHTS, SCALES) if needs[mode] <= STUDENT_SHARE * free]
    if (least := asked or SCALES) not in fitting:
        hint = "; distill_mode='scales' needs less" * (SCALES in fitting)
        raise AccelError(_shortage(least, needs, free) + hint)
    return asked or fitting[0]


def warn_of_scales(needs: dict[str, float], free: float) -> None:
    warn(_shortage(WEIGHTS, needs, free) + ", so only the scales are trained")


def _shortage(mode: str, needs: dict[str, float], free: float) -> str:
    needed = size(int(needs[mode] / STUDENT_SHARE))
    return f"distilling the {mode} needs about {needed} of memory, and {size(int(free))} is free"
