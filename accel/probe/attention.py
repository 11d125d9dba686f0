"""Each layer's spec, from the calls of the attention function that a trace has recorded."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from accel.probe.model_spec import AttentionSpec
from accel.probe.trace import MASK_COLUMNS, AttentionCall
from kvcache.quantization.codecs import HEAD_DIM_STEP, MAX_HEAD_DIM

# Tensors that models pass to the attention function, and that we apply or that change nothing.
_KNOWN_TENSORS = {"s_aux", "position_ids", "cache_position"}


class UnsupportedError(Exception):
    """Its message completes "this model is not supported: "."""


class UpProjection(NamedTuple):
    """The linear layer that makes K and V of a latent with `rank` channels."""

    module: str
    rank: int
    value_dim: int


class Use(NamedTuple):
    """One call of the attention function. A forward makes them in a fixed order.

    Attributes:
        module: the attention module's name.
        layer: the index in `ModelSpec.layers` of the K and V that it reads.
        is_first, is_last: its place among the calls that read them.
        output: the output projection's name, if the module has one.
        expansion: given if the layer stores a latent.
    """

    module: str
    layer: int
    is_first: bool
    is_last: bool
    scale: float
    output: str | None
    expansion: UpProjection | None


def layers_of(
    calls: Sequence[AttentionCall], modules: Mapping[str, Any]
) -> tuple[list[AttentionSpec], list[Use]]:
    layers: list[AttentionSpec] = []
    writers: list[AttentionCall] = []
    uses = []
    for call in calls:
        spec, expansion = _spec_of(call, modules)
        same = (n for n, w in enumerate(writers) if w.keys is call.keys and w.values is call.values)
        index = len(layers) if call.cached else next(same, len(layers))
        if is_first := index == len(layers):
            layers.append(spec)
            writers.append(call)
        elif spec != replace(layers[index], sharers=0):
            raise UnsupportedError("layers that share K and V attend to them in different ways")
        else:
            layers[index] = replace(layers[index], sharers=layers[index].sharers + 1)
        width = call.queries.shape[1] * call.values.shape[3]
        output = next((name for name in call.after if shape_of(modules[name])[1] == width), None)
        scale = call.options.get("scaling") or call.queries.shape[3] ** -0.5
        uses.append(Use(call.module, index, is_first, False, float(scale), output, expansion))
    last = {use.layer: place for place, use in enumerate(uses)}
    return layers, [use._replace(is_last=last[use.layer] == n) for n, use in enumerate(uses)]


def padded_size(channels: int) -> int:
    return channels + -channels % HEAD_DIM_STEP


def shape_of(module: Any) -> tuple[int, int]:
    """A linear layer's or a table's `(outputs, inputs)`."""
    rows, columns = module.weight.shape
    return (columns, rows) if isinstance(module, Conv1D) else (rows, columns)


def _spec_of(
    call: AttentionCall, modules: Mapping[str, Any]
) -> tuple[AttentionSpec, UpProjection | None]:
    for name, value in call.options.items():
        if isinstance(value, torch.Tensor) and name not in _KNOWN_TENSORS:
            feature = "sparse indexer" if "indices" in name else name.replace("_", " ")
            raise UnsupportedError(f"its attention has a {feature}")
    # Where no row is padded, transformers makes no mask, and this flag alone decides.
    if not call.options.get("is_causal", getattr(modules[call.module], "is_causal", True)):
        raise UnsupportedError("its attention is bidirectional")
    (_, heads, _, dim), value_dim = call.keys.shape, call.values.shape[3]
    if expansion := _expansion_of(call, modules):
        heads, dim = 1, sum(part.shape[3] for part in call.cached)
        value_dim = dim
    if max(dim, value_dim) > MAX_HEAD_DIM:
        raise UnsupportedError(f"its head size {max(dim, value_dim)} is over {MAX_HEAD_DIM}")
    window, is_chunked = _window_of(call.mask)
    spec = AttentionSpec(
        query_heads=call.queries.shape[1],
        kv_heads=heads,
        head_dim=padded_size(dim),
        window=window,
        value_dim=padded_size(value_dim),
        is_chunked=is_chunked,
        softcap=float(call.options.get("softcap") or 0),
        has_sinks=call.options.get("s_aux") is not None,
        is_latent=bool(expansion),
        input_size=0 if call.hidden is None else call.hidden.shape[-1],
    )
    return spec, expansion


def _expansion_of(call: AttentionCall, modules: Mapping[str, Any]) -> UpProjection | None:
    """In MLA, the cache gets a latent and a rotary key, and one product makes K and V of them."""
    if len(call.before) != 1 or [x.shape[1] for x in call.cached] != [1, 1]:
        return None
    (latent, rotary), up = call.cached, modules[call.before[0]]
    if up.bias is not None or shape_of(up)[1] != latent.shape[3]:
        return None
    expanded = up(latent)[:, 0].unflatten(2, (call.keys.shape[1], -1)).transpose(1, 2)
    own = call.keys.shape[3] - rotary.shape[3]
    keys = torch.cat((expanded[..., :own], rotary.expand(-1, call.keys.shape[1], -1, -1)), 3)
    is_same = torch.equal(keys, call.keys) and torch.equal(expanded[..., own:], call.values)
    return UpProjection(call.before[0], latent.shape[3], call.values.shape[3]) if is_same else None


def _window_of(mask: dict[str, Any] | None) -> tuple[int | None, bool]:
    """Compares one late row of the mask with those of full, sliding and chunked attention."""
    if mask is None:
        raise UnsupportedError("its attention is bidirectional, or makes a mask of its own")
    if "window" not in mask:
        size, zero = mask.get("local_size"), torch.tensor(0)
        query = min(2 * (size or 1 << 15), MASK_COLUMNS - 2)
        keys = torch.arange(query + 2)
        seen = mask["mask_function"](zero, zero, torch.tensor(query), keys)
        oldest: dict[tuple[int | None, bool], int] = {(None, False): 0}
        if size:
            oldest = {(size, False): query + 1 - size, (size, True): query - query % size} | oldest
        fits = (k for k, n in oldest.items() if (seen == (keys >= n) & (keys <= query)).all())
        mask["window"] = next(fits, None)
    if mask["window"] is None:
        raise UnsupportedError("its attention is bidirectional, or has a mask of another kind")
    window: tuple[int | None, bool] = mask["window"]
    return window
