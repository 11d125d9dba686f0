"""Tries the host on a model's skeleton, against the stock forward, before any weight is read."""

import functools
from typing import Any, NamedTuple

import torch

from accel.hf.attach import attach
from accel.hf.cache import CACHE_KEYWORD
from accel.hf.forward import forward_ragged
from accel.hf.fusion import Fusions, find_fusions
from accel.hf.model import new_cache
from accel.hf.own_layers import refusal
from accel.probe import skeleton
from accel.probe.anatomy import Anatomy, probe_ids, trial_run
from accel.probe.attention import UnsupportedError
from accel.probe.configs import fixed_rope_length, text_config

_TOLERANCE = 1e-3
# For two sequences, how many tokens each pass gives them and how many of those are then kept.
_PASSES = (((1, 1), (1, 1)), ((3, 1), (2, 1)), ((1, 2), (1, 2)))
_PROMPT, _LENGTH = 2, 6


class Trial(NamedTuple):
    """`is_stepwise` is as in `RecurrentLayer`."""

    fusions: Fusions
    is_stepwise: bool


@functools.lru_cache(64)
def try_host(anatomy: Anatomy) -> Trial:
    """Refuses a model that keeps a state which we do not know of, or whose attention differs."""
    with trial_run(anatomy.config):
        model = skeleton.build(anatomy.config, anatomy.kind, spread=0.1)
        # One recurrent module of each class stands for the others, which are slow in PyTorch.
        modules = [model.get_submodule(name) for name in sorted(anatomy.skippable)]
        for module in set(modules) - set({type(module): module for module in modules}.values()):
            skeleton.bypass(module)
        ids = probe_ids(anatomy.config, 2 * _LENGTH).view(2, _LENGTH)
        expected = model(ids, use_cache=False).logits
        attach(model, anatomy, owns_weights=False, is_stepwise=False)
        error = _worst_error(model, ids, expected)
        if is_stepwise := bool(anatomy.recurrent) and not error < _TOLERANCE:
            for name in anatomy.recurrent:
                model.get_submodule(name).is_stepwise = True
            error = _worst_error(model, ids, expected)
        if not error < _TOLERANCE:
            raise UnsupportedError(
                f"in a trial on accel's cache, its logits are off by {error:.1%}"
            )
        return Trial(find_fusions(model), is_stepwise)


def _worst_error(model: Any, ids: torch.Tensor, expected: torch.Tensor) -> float:
    """`ids` is `[2, tokens]`, and `expected` the stock logits for them."""
    with (cache := new_cache(model)).prefilling():
        pairs = [(model(ids[:, :_PROMPT], **{CACHE_KEYWORD: cache}).logits, expected[:, :_PROMPT])]
    for counts, kept in _PASSES:
        starts = list(cache.store.lengths)
        spans = [(row, slice(at, at + counts[row])) for row, at in enumerate(starts)]
        logits = forward_ragged(model, cache, [ids[span].tolist() for span in spans], starts).logits
        pairs.append((logits[0], torch.cat([expected[span] for span in spans])))
        cache.truncate([at + count for at, count in zip(starts, kept, strict=True)])
    return float(torch.stack([(ours - stock).norm() / stock.norm() for ours, stock in pairs]).max())


def check_layers(anatomy: Anatomy, feature: str) -> None:
    """Refuses a feature that runs the layers itself, before any weights are loaded."""
    depth = text_config(anatomy.config).num_hidden_layers
    if len(try_host(anatomy).fusions.layers) != depth or fixed_rope_length(anatomy.config):
        raise refusal(anatomy, feature)
