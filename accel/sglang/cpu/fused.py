"""Runs each layer of a model like Llama in one native call, as the transformers host does."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_attn_backend

from accel.compression.stages.early_exit import ExitPart
from accel.errors import AccelError
from accel.sglang.backend import Backend
from accel.sglang.cpu.decoders import Body, UnsupportedError
from accel.sglang.modules import body_of
from drafters.self_drafting.tide.exits import Exits
from kvcache.kernels import decode_layer, fill_layer, run_layer

logger = logging.getLogger(__name__)


def fuse(model: Any, routers: ExitPart | None) -> None:
    """It leaves the model's `Layers` in `accel_layers`."""
    try:
        body = Body(model)
    except UnsupportedError as reason:
        if routers and routers.is_on:
            raise AccelError(f"early_exit needs fused layers, which rules out {reason}") from None
        logger.warning("accel: layers run operator by operator, which is slower, for %s", reason)
    else:
        owner, method = body_of(model)
        model.accel_layers = layers = body.layers()
        exits = routers.exits(len(layers.decoders), layers.norm.weight) if routers else None
        setattr(owner, method, partial(_forward, body, exits, getattr(owner, method)))


def _forward(
    body: Body,
    exits: Exits | None,
    stock: Callable[..., Any],
    input_ids: torch.Tensor,
    positions: torch.Tensor,
    forward_batch: Any,
    input_embeds: torch.Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Final and any aux hidden states `[tokens, hidden]`. Ids and positions are `[tokens]`."""
    backend = get_attn_backend()
    # The fused layer knows no adapters.
    has_adapters = any(forward_batch.lora_ids or ())
    adapted = attuner.share if (attuner := getattr(backend, "attuner", None)) else 0
    if not isinstance(backend, Backend) or backend.is_scanning or has_adapters or 0 < adapted < 1:
        return stock(input_ids, positions, forward_batch, input_embeds, *args, **kwargs)
    x = body.module.embed_tokens(input_ids) if input_embeds is None else input_embeds.float()
    aux_hidden, captured = [], getattr(body.module, "layers_to_capture", ())
    buffer, angles = backend.score_buffer, body.angles(x, positions)
    shortcut = getattr(forward_batch.spec_info, "shortcut", None)
    if exits and backend.mode == "decode":
        shortcut = exits.begin(positions.tolist())
    decoders = backend.attuner.adapted(body.decoders) if adapted else body.decoders
    layers = zip(decoders, backend.pool.layers, backend.batches, angles, strict=True)
    for index, (decoder, layer, batch, (cos, sin)) in enumerate(layers):
        if index in captured:
            aux_hidden.append(x)
        if shortcut and index >= shortcut.first:
            given = (decoder, layer, batch)
            run, fill = (partial(f, *given, cos=cos, sin=sin) for f in (decode_layer, fill_layer))
            x = shortcut.layer(index, x, run, fill)
        elif backend.mode == "decode":
            inputs = buffer.inputs_for(index, decoder) if buffer else None
            x = decode_layer(decoder, layer, batch, x, cos, sin, inputs)
        else:
            record = partial(buffer.add, index) if buffer else None
            x = run_layer(decoder, layer, batch, "prefill", x, cos, sin, record)
    return (body.norm.reference(x), aux_hidden) if aux_hidden else body.norm.reference(x)
