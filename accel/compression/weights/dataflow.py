"""Measures how a model's matrices are wired, by running a few tokens through its skeleton."""

from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import torch

from accel.probe import skeleton
from accel.probe.anatomy import Anatomy, probe_ids, trial_run

_TOKENS, _TOLERANCE = 4, 1e-4


class Dataflow(NamedTuple):
    """Each is by a matrix's name.

    Attributes:
        siblings: all the matrices that read its input, in the order of their use.
        residuals: if its output is added to the residual stream, the norm that read that last.
        feeds_attention: those whose outputs for a token reach later tokens through attention.
    """

    siblings: dict[str, tuple[str, ...]]
    residuals: dict[str, str]
    feeds_attention: frozenset[str]


def dataflow_of(anatomy: Anatomy, matrices: Collection[str]) -> Dataflow:
    # The name, input and output of each matrix and norm, in the order in which they run.
    steps: list[tuple[str, torch.Tensor, torch.Tensor]] = []

    def record(name: str, module: Any, arguments: Any, output: Any) -> None:
        if arguments and isinstance(output, torch.Tensor):
            # Some models add the residual in place.
            is_matrix = name in matrices
            steps.append(
                (name, arguments[0] if is_matrix else arguments[0].clone(), output.clone())
            )

    with trial_run(anatomy.config):
        model = skeleton.build(anatomy.config)
        for name, module in model.named_modules():
            if name in matrices or (not module._modules and "Norm" in type(module).__name__):
                module.register_forward_hook(partial(record, name))
        model(input_ids=probe_ids(anatomy.config, _TOKENS)[None], use_cache=False)

    readers: dict[int, list[str]] = {}
    residuals, streams, seen = {}, {}, set()
    for at, (name, x, y) in enumerate(steps):
        if name not in matrices:
            streams[x.numel(), x.shape[-1]] = name, x
        elif name not in seen:
            seen.add(name)
            readers.setdefault(id(x), []).append(name)
            norm, before = streams.get((y.numel(), y.shape[-1]), ("", y))
            if norm and any(_is_sum(after, before, y) for _, after, _ in steps[at + 1 : at + 2]):
                residuals[name] = norm
    siblings = {name: tuple(names) for names in readers.values() for name in names}
    outputs = {use.output for use in anatomy.uses}
    attentions = {use.module for use in anatomy.uses}
    inside = (name for name in siblings if name.rpartition(".")[0] in attentions)
    return Dataflow(siblings, residuals, frozenset(inside) - outputs)


def _is_sum(total: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> bool:
    if total.numel() != first.numel():
        return False
    error = total.flatten() - first.flatten() - second.flatten()
    return bool(error.norm() < _TOLERANCE * second.norm())
