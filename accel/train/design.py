"""Sizes a new drafter for its target. On a CPU every weight that it reads costs time."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from accel.config.recipe import Recipe
from accel.errors import AccelError, warn
from accel.io.checkpoint import Checkpoint
from accel.io.drafter_config import plain_frequencies
from accel.io.drafter_files import DrafterFiles, kv_width
from accel.probe.configs import text_config
from drafters.dflash.shape import HIDDEN_CONTEXT, MLP_HEAD, LayerMask, MethodSettings, Shape
from drafters.methods import METHODS
from drafters.self_drafting import SELF_DRAFTERS

HEAD_SIZE = 64
METHOD_RANK = 256
# An early layer tells which token is at a position, and a late one what the target expects next.
AUX_DEPTHS = (0.4, 0.7)
ON_CPU = {
    "layers": 2,
    "drafts": 5,
    "vocabulary": 4096,
    "batch": 6,
    "learning_rate": 1e-3,
    "store_gb": 8.0,
}
ON_GPU = {"layers": 3, "drafts": 7, "vocabulary": 32768, "batch": 32, "learning_rate": 6e-4}
# A GPU writes millions of tokens in the default time, and would learn 8 GB of them by heart.
GPU_STORE_GB, FREE_DISK_SHARE = 256, 0.5


def find_start(recipe: Recipe, target: Checkpoint) -> DrafterFiles | None:
    """The drafter given by `--init`, if any."""
    if recipe.init is None:
        return None
    start = DrafterFiles.find(recipe.init)
    if not start.origin:
        raise AccelError(f"--init takes a drafter that accel has trained, and {start.name} is not")
    start.check_fits(target.config)
    if recipe.layers not in (None, layers := len(start.shape.layer_masks)):
        raise AccelError(f"--layers is {recipe.layers}, and {start.name} has {layers}")
    return start


def resolved(recipe: Recipe, device: torch.device, start: Shape | None = None) -> Recipe:
    defaults: dict[str, Any] = ON_CPU if device.type == "cpu" else ON_GPU
    defaults = defaults | {"answer_seed": recipe.seed, "loss": "distill"}
    if kind := SELF_DRAFTERS.get(recipe.method):
        defaults |= kind.ON_CPU if device.type == "cpu" else kind.ON_GPU
        defaults |= {} if recipe.markov else {"layers": None}
    if start:
        defaults |= {"layers": len(start.layer_masks), "drafts": start.drafts}
    return replace(recipe, **{k: v for k, v in defaults.items() if getattr(recipe, k) is None})


def store_gb(recipe: Recipe, folder: Path, stored_bytes: int) -> float:
    """For a `resolved` recipe. A GPU's default is not in it, or a run could not be resumed."""
    free = shutil.disk_usage(folder).free + stored_bytes
    return recipe.store_gb or min(GPU_STORE_GB, FREE_DISK_SHARE * free / 1e9)


def shape_for(
    target: Checkpoint, recipe: Recipe, device: torch.device, start: Shape | None = None
) -> Shape:
    """Takes a `resolved` recipe. Plain DFlash is the format that all loaders read."""
    assert recipe.layers and recipe.drafts
    config = text_config(target.config)
    hidden, tokenizer = config.hidden_size, target.require_tokenizer()
    heads = max(2, hidden // HEAD_SIZE // 2 * 2)
    unused = (tokenizer.mask_token_id, tokenizer.unk_token_id, tokenizer.pad_token_id, 0)

    method, is_causal = None, bool(recipe.window)
    if kind := METHODS.get(recipe.method):
        sizes = (min(METHOD_RANK, hidden), recipe.passes or kind.PASSES)
        method = MethodSettings(recipe.method, *sizes, recipe.proposal_mix)
        is_causal = is_causal if kind.IS_CAUSAL is None else kind.IS_CAUSAL or recipe.causal_editor
    has_markov = recipe.markov and not method
    # In the shifted layout the first draft token goes through all layers, and no row is wasted.
    is_shifted = has_markov and (start is None or start.is_shifted)
    if start and start.is_shifted and not is_shifted:
        warn("--init has the shifted layout and this drafter fills in, so it will relearn much")
    shape = Shape(
        hidden=hidden,
        vocabulary=config.vocab_size,
        layer_ids=layer_ids_for(config.num_hidden_layers),
        block=recipe.drafts + (not is_shifted),
        is_shifted=is_shifted,
        mask_token=next(t for t in unused if t is not None and t < config.vocab_size),
        layer_masks=(LayerMask(recipe.window or None, is_causal),) * recipe.layers,
        heads=heads,
        kv_heads=heads // 2,
        dim=HEAD_SIZE,
        inner=width(hidden, 4 / 3 if device.type == "cpu" else 3),
        frequencies=plain_frequencies(HEAD_SIZE),
        markov=MLP_HEAD if has_markov else None,
        markov_rank=width(hidden, 2 / 3) if has_markov else 0,
        method=method,
        context=recipe.draft_context,
        kv_width=0 if recipe.draft_context == HIDDEN_CONTEXT else kv_width(config),
    )
    inherited = ("layer_ids", "mask_token", "heads", "kv_heads", "inner") if start else ()
    return replace(shape, **{name: getattr(start, name) for name in inherited})


def width(hidden: int, share: float) -> int:
    return max(1, round(share * hidden / 64)) * 64


def layer_ids_for(depth: int) -> tuple[int, ...]:
    """SGLang cannot capture the last layer's output, so it is never an aux layer."""
    if depth < 2:
        raise AccelError("a drafter needs a model of at least two layers")
    wanted = (1, *(int(share * depth) for share in AUX_DEPTHS), depth - 2)
    return tuple(sorted({min(index, depth - 2) for index in wanted}))
