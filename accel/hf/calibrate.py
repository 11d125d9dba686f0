"""Runs text through a model and fits each layer's transform on what its attention sees."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from accel import options
from accel.errors import AccelError
from accel.hf.cache import CACHE_KEYWORD, PagedCache
from accel.hf.convert import decoder_layers
from accel.hf.layers import Attention
from accel.hf.runtime import Observer
from accel.runtime import kv_specs, scanning
from accel.utils.progress import Progress, silent
from kvcache.calibration import balanced, hadamard, oscar
from kvcache.calibration.moments import LayerMoments, LayerRecorder
from kvcache.quantization.basis import Basis, Transform
from kvcache.sparse.basis import KeyBasis
from kvcache.store import KVStore

Sequences = Sequence[Sequence[int]]
Receiver = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]


def fit(
    model: Any, method: str, sequences: Sequences, progress: Progress = silent
) -> list[Transform]:
    if method == options.OSCAR:
        recorders = [oscar.Recorder() for _ in decoder_layers(model)]
        _observe(model, sequences, [r.add_queries for r in recorders], "Reading queries", progress)
        _observe(model, sequences, [r.add_values for r in recorders], "Reading values", progress)
        return with_sensitivity(model, [r.result() for r in recorders], sequences[:1])

    moments = _moments(model, sequences, progress)
    if method == options.HADAMARD:
        return [hadamard.fit(layer) for layer in moments]
    transforms = []
    for layer, attention in zip(moments, attentions_of(model), strict=True):
        transforms.append(balanced.fit(layer, output_projection(attention)))
        progress("Fitting", len(transforms), len(moments))
    return transforms


def key_bases(model: Any, sequences: Sequences, progress: Progress) -> list[KeyBasis]:
    """For the scan."""
    rotates = scanning.rotates(model._accel.model_spec)
    return [KeyBasis.of(layer.keys, rotates) for layer in _moments(model, sequences, progress)]


def with_sensitivity(
    model: Any, bases: Sequence[tuple[Basis, Basis]], sequences: Sequences
) -> list[Transform]:
    """Completes bases of keys and values that were not fitted on our moments."""
    return [
        Transform(keys, values, layer.sensitivity(keys))
        for (keys, values), layer in zip(bases, _moments(model, sequences, silent), strict=True)
    ]


def _moments(model: Any, sequences: Sequences, progress: Progress) -> list[LayerMoments]:
    context = model._accel.model_spec.context
    recorders = [
        LayerRecorder(frequencies_of(model, index), context, attention.scaling)
        for index, attention in enumerate(attentions_of(model))
    ]
    _observe(model, sequences, [r.add for r in recorders], "Reading keys", progress)
    return [recorder.result() for recorder in recorders]


def _observe(
    model: Any, sequences: Sequences, receivers: Sequence[Receiver], label: str, progress: Progress
) -> None:
    for done, ids in enumerate(sequences, 1):
        observe(model, ids, lambda layer, *seen: receivers[layer](*seen[:3]))
        progress(label, done, len(sequences))


@torch.no_grad()
def observe(model: Any, ids: Sequence[int], observer: Observer, start: int = 0) -> None:
    """One pass on exact pages that evict nothing, from the position `start` on."""

    def checked(layer: int, *tensors: torch.Tensor) -> None:
        if not all(tensor.sum(dtype=torch.float32).isfinite() for tensor in tensors):
            raise AccelError(f"the model's activations are not finite in layer {layer}")
        observer(layer, *tensors)

    store = KVStore(kv_specs.exact_specs(model._accel.model_spec), model.device)
    model.base_model(
        input_ids=torch.tensor([ids], device=model.device),
        position_ids=start + torch.arange(len(ids), device=model.device)[None],
        accel_observer=checked,
        **{CACHE_KEYWORD: PagedCache(store)},
    )


def attentions_of(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, Attention)]


def output_projection(attention: Any) -> torch.Tensor:
    """`[hidden, query_heads * dim]`."""
    output = attention.c_proj if hasattr(attention, "c_proj") else attention.o_proj
    dense: torch.Tensor = output.matrix.dense()
    return dense


def frequencies_of(model: Any, layer: int) -> torch.Tensor | None:
    """Gemma 3 has one set for its sliding layers and one for the others; GPT-2 has none."""
    rotary = getattr(model.base_model, "rotary_emb", None)
    if rotary is None:
        return None
    name = (
        "inv_freq" if hasattr(rotary, "inv_freq") else f"{model.config.layer_types[layer]}_inv_freq"
    )
    return rotary.get_buffer(name)
