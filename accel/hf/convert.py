"""Replaces the modules of one stock model with ours. No class of transformers is changed."""

import functools
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from accel.errors import AccelError, warn
from accel.hf.layers import FusedLayer, GPT2Attention, RotaryAttention
from accel.hf.modules import Embedding, Experts, Linear
from accel.hf.packed_modules import PackedModule
from accel.hf.third_party_weights import ThirdPartyWeight, holds_only, is_third_party
from accel.io.model_spec import gate_of
from quant.memory import release
from quant.weights import Weight


def convert(model: Any) -> None:
    place = (model.dtype, model.device)
    _convert_vocabulary(model)
    for index, layer in enumerate(decoder_layers(model)):
        _convert_linears(layer, place)
        if model.config.model_type == "gpt2":
            layer.attn = GPT2Attention(layer.attn, index, _gpt2_scale(layer.attn, index))
            continue
        activation = gate_of(model.config)
        if (experts := getattr(layer.mlp, "experts", None)) is not None:
            if not holds_only(experts, "gate_up_proj", "down_proj"):
                raise AccelError("accel does not run experts that another tool has quantized")
            layer.mlp.experts = Experts(experts.gate_up_proj, experts.down_proj, activation)
        layer.self_attn = RotaryAttention(layer.self_attn, index, layer.self_attn.scaling)
        mix_in(layer, FusedLayer)
        layer.prepare(index, activation)
    if any(isinstance(getattr(m, "matrix", None), ThirdPartyWeight) for m in model.modules()):
        warn(
            "layers that another tool has quantized run on that tool's kernels, which may be slower"
        )
    if model.device.type == "cpu":
        # Transformers refuses to cast a quantized model, but only floats are left in this one.
        nn.Module.float(model)
        # The remaining parameters are small, and copying them releases the mapped checkpoint.
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()


def decoder_layers(model: Any) -> Any:
    return model.base_model.h if model.config.model_type == "gpt2" else model.base_model.layers


def mix_in(module: Any, mixin: type) -> None:
    module.__class__ = _mixed(mixin, module.__class__)


@functools.cache
def _mixed(mixin: type, stock: type) -> Any:
    # `save_pretrained` records the class's name as the architecture, and transformers looks up a
    # model's weight conversions and its source by the class's module.
    return type(stock.__name__, (mixin, stock), {"__module__": stock.__module__})


def _convert_vocabulary(model: Any) -> None:
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    head_matrix = _take(head)
    is_tied = hasattr(head, "weight") and table.weight is head.weight
    matrix = head_matrix if is_tied else _take(table)
    is_scaled = hasattr(table, "embed_scale") or getattr(table, "scale", None)
    scale = model.config.hidden_size**0.5 if is_scaled else None
    model.set_input_embeddings(Embedding(matrix, scale))
    model.lm_head = Linear(head_matrix)
    if matrix is head_matrix:
        model.lm_head._buffers.clear()


def _convert_linears(parent: nn.Module, place: tuple[Any, Any]) -> None:
    for name, child in list(parent.named_children()):
        if isinstance(child, PackedModule):
            setattr(parent, name, Linear(child.matrix, child.is_transposed))
        elif isinstance(child, nn.Linear | Conv1D) or hasattr(child, "in_features"):
            matrix = ThirdPartyWeight(child, *place) if is_third_party(child) else _take(child)
            setattr(parent, name, Linear(matrix, transposed=isinstance(child, Conv1D)))
        else:
            _convert_linears(child, place)


def _take(stock: Any) -> Weight:
    """Takes a stock module's matrix, which leaves the module unusable."""
    if isinstance(stock, PackedModule):
        return stock.matrix
    if not holds_only(stock, "weight", "bias"):
        raise AccelError("accel does not run a head or embedding that another tool has quantized")
    dense = stock.weight.T if isinstance(stock, Conv1D) else stock.weight
    matrix = Weight(dense, getattr(stock, "bias", None))
    if matrix.tiled:
        release(stock.weight)
    return matrix


def _gpt2_scale(attention: Any, index: int) -> float:
    scale = attention.head_dim**-0.5 if attention.scale_attn_weights else 1.0
    return float(scale / (index + 1) if attention.scale_attn_by_inverse_layer_idx else scale)
