"""Sizes a new drafter for its target. On a CPU every weight that it reads costs time."""

from dataclasses import replace
from typing import Any

import torch

from accel.checkpoint import Checkpoint
from accel.drafter_config import plain_frequencies
from accel.errors import AccelError
from accel.training.recipe import Recipe
from drafters.dflash.shape import MLP_HEAD, Shape, Sight

HEAD_SIZE = 64
# An early layer tells which token stands at a place, and a late one what the target expects next.
TAP_DEPTHS = (0.4, 0.7)
ON_CPU = {"layers": 2, "drafts": 5, "vocabulary": 4096, "batch": 6, "learning_rate": 1e-3}
ON_GPU = {"layers": 3, "drafts": 7, "vocabulary": 32768, "batch": 32, "learning_rate": 6e-4}


def settled(recipe: Recipe, device: torch.device) -> Recipe:
    defaults: dict[str, Any] = ON_CPU if device.type == "cpu" else ON_GPU
    return replace(recipe, **{k: v for k, v in defaults.items() if getattr(recipe, k) is None})


def shape_for(target: Checkpoint, recipe: Recipe, device: torch.device) -> Shape:
    """Takes a `settled` recipe. Without a Markov head it is the form that all loaders read."""
    assert recipe.layers and recipe.drafts
    config = getattr(target.config, "text_config", target.config)
    hidden, tokenizer = config.hidden_size, target.require_tokenizer()
    heads = max(2, hidden // HEAD_SIZE // 2 * 2)
    unused = (tokenizer.mask_token_id, tokenizer.unk_token_id, tokenizer.pad_token_id, 0)

    def width(share: float) -> int:
        return max(1, round(share * hidden / 64)) * 64

    return Shape(
        hidden=hidden,
        vocabulary=config.vocab_size,
        layer_ids=layer_ids_for(config.num_hidden_layers),
        # In the shifted layout the first draft has all the layers, and no row is wasted.
        block=recipe.drafts + (not recipe.markov),
        is_shifted=recipe.markov,
        mask_token=next(t for t in unused if t is not None and t < config.vocab_size),
        sights=(Sight(recipe.window or None, bool(recipe.window)),) * recipe.layers,
        heads=heads,
        kv_heads=heads // 2,
        dim=HEAD_SIZE,
        inner=width(4 / 3 if device.type == "cpu" else 3),
        frequencies=plain_frequencies(HEAD_SIZE),
        markov=MLP_HEAD if recipe.markov else None,
        markov_rank=width(2 / 3) if recipe.markov else 0,
    )


def layer_ids_for(depth: int) -> tuple[int, ...]:
    """SGLang cannot capture the last layer's output, so that one is never among them."""
    if depth < 2:
        raise AccelError("a drafter needs a model of at least two layers")
    wanted = (1, *(int(share * depth) for share in TAP_DEPTHS), depth - 2)
    return tuple(sorted({min(index, depth - 2) for index in wanted}))
