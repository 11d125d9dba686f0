"""Runs text through a model, and fits each layer's transform to what its attention sees."""

from collections.abc import Callable, Sequence

import torch

from kvcache.calibration import balanced, hadamard, oscar
from kvcache.calibration.moments import LayerMoments, LayerRecorder
from kvcache.calibration.observed import ObservedModel, Progress, Sequences
from kvcache.quantization.basis import Basis, Transform

# Takes one layer's queries, keys and values.
Receiver = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]


def fit_hadamard(model: ObservedModel, ids: Sequence[int]) -> list[Transform]:
    """Fits on a probe: one short sequence is enough to estimate the means."""
    return [hadamard.fit(layer) for layer in moments(model, [ids], is_weighted=True)]


def fit_balanced(model: ObservedModel, sequences: Sequences, progress: Progress) -> list[Transform]:
    transforms = []
    for index, layer in enumerate(moments(model, sequences, progress, is_weighted=True)):
        transforms.append(balanced.fit(layer, model.output_weight(index)))
        progress("Fitting", index + 1, len(model.layers))
    return transforms


def fit_oscar(model: ObservedModel, sequences: Sequences, progress: Progress) -> list[Transform]:
    recorders = [oscar.Recorder() for _ in model.layers]
    _record(model, sequences, [r.add_queries for r in recorders], "Reading queries", progress)
    _record(model, sequences, [r.add_values for r in recorders], "Reading values", progress)
    return with_sensitivity(model, [r.result() for r in recorders], sequences[0])


def with_sensitivity(
    model: ObservedModel, bases: Sequence[tuple[Basis, Basis]], ids: Sequence[int]
) -> list[Transform]:
    """Builds transforms from K and V bases fitted elsewhere, by measuring their sensitivity."""
    return [
        Transform(keys, keys if layer.layer.is_latent else values, layer.sensitivity(keys))
        for (keys, values), layer in zip(bases, moments(model, [ids]), strict=True)
    ]


def moments(
    model: ObservedModel,
    sequences: Sequences,
    progress: Progress | None = None,
    is_weighted: bool = False,
) -> list[LayerMoments]:
    recorders = [LayerRecorder(layer, model.context, is_weighted) for layer in model.layers]
    _record(model, sequences, [r.add for r in recorders], "Reading keys", progress)
    return [recorder.result() for recorder in recorders]


def _record(
    model: ObservedModel,
    sequences: Sequences,
    receivers: Sequence[Receiver],
    label: str,
    progress: Progress | None,
) -> None:
    for done, ids in enumerate(sequences, 1):
        model.observe(ids, lambda layer, x: receivers[layer](x.queries, x.keys, x.values))
        if progress:
            progress(label, done, len(sequences))
