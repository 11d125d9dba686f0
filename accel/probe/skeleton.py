"""The stock model in float32, with stand-ins for its weights. It runs in little time and memory.

Unlike a model on the meta device it computes real numbers, so code that branches on them runs, and
two ways of running it can be compared.
"""

import copy
import zlib
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from accel.probe.configs import auto_class

# A larger parameter is a view of one vector, whose rows overlap.
_MOST_VALUES = 1 << 16


def build(config: Any, kind: Any = None, spread: float = 0.0) -> Any:
    """`kind` is the class, if not the usual one. Norms are 1, plus noise of this `spread`."""
    config = copy.deepcopy(config)
    make = (
        kind._from_config
        if kind
        else partial(auto_class(config).from_config, trust_remote_code=False)
    )
    with torch.device("meta"):
        model = make(config, dtype=torch.float32, attn_implementation="eager")
    with torch.device("cpu"), torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        _fill(model, "", model, spread)
    return model.eval()


def use_attention(model: Any, name: str) -> None:
    """Sets the attention function that is registered under this name, in every submodel."""
    configs = (vars(module).get("config") for module in model.modules())
    for config in {id(c): c for c in configs if isinstance(c, PreTrainedConfig)}.values():
        config._attn_implementation = name


def is_stand_in(tensor: Any) -> bool:
    """Whether it is one of a skeleton's large tensors, which must never be copied."""
    return type(tensor) is nn.Parameter and tensor.untyped_storage().nbytes() < tensor.nbytes


def scan_chunk(module: Any) -> int | None:
    """Mamba's scan pads any input to chunks of this size, which changes no result."""
    return vars(module).get("chunk_size") if hasattr(module, "A_log") else None


def bypass(module: Any) -> None:
    """Makes a costly module a cheap function of its input, of the same shape."""
    module.forward = lambda hidden_states, *others, **more: hidden_states.tanh()


def _fill(module: Any, name: str, owner: Any, spread: float) -> None:
    owner = module if isinstance(module, PreTrainedModel) else owner
    for child_name, child in module.named_children():
        _fill(child, child_name, owner, spread)
    if scan_chunk(module):
        module.chunk_size = 4
    if buffers := dict(module.named_buffers(recurse=False)):
        module._buffers |= {k: torch.zeros(x.shape, dtype=x.dtype) for k, x in buffers.items()}
        # As `from_pretrained` does, for tables such as RoPE's.
        owner._init_weights(module)
    for key, meta in module.named_parameters(recurse=False, remove_duplicate=False):
        values = _values(
            meta, spread, is_bias="bias" in key, is_table=isinstance(module, nn.Embedding)
        )
        module._parameters[key] = nn.Parameter(values.to(meta.dtype), requires_grad=False)

    if isinstance(module, nn.Linear | Conv1D) and is_stand_in(module.weight):
        outputs, inputs = module.weight.shape[:: -1 if isinstance(module, Conv1D) else 1]
        # A small subclass may be a router, with a forward of its own.
        if type(module) in (nn.Linear, Conv1D) or min(outputs, inputs) > 1024:
            vars(module)["forward"] = _sparse_product(
                name, inputs, outputs, module.bias is not None
            )
    elif "down_proj" in module._parameters and any(map(is_stand_in, module._parameters.values())):
        bypass(module)


def _values(meta: torch.Tensor, spread: float, is_bias: bool, is_table: bool) -> torch.Tensor:
    if meta.ndim < 2 or is_bias:
        return 0.1 * torch.randn(meta.shape) if is_bias else 1 + spread * torch.randn(meta.shape)
    scale = 1 if is_table else max(1, meta.shape[-1]) ** -0.5
    if meta.numel() <= _MOST_VALUES:
        return scale * torch.randn(meta.shape)
    # Hashed tables have millions of rows.
    strides = [int(size < 1 << 20) for size in meta.shape]
    reach = sum(size * stride for size, stride in zip(meta.shape, strides, strict=True))
    return (scale * torch.randn(reach + 1)).as_strided(meta.shape, strides)


@lru_cache(64)
def _sparse_product(
    name: str, inputs: int, outputs: int, has_bias: bool
) -> Callable[[torch.Tensor], torch.Tensor]:
    """A linear layer in which each output has two inputs. Layers of one name and shape share it."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    first, second = torch.randint(inputs, (2, outputs), generator=generator)
    one, other, bias = torch.randn(3, outputs, generator=generator) / 2**0.5
    bias *= 0.1 * has_bias
    return lambda x: torch.addcmul(bias, x[..., first], one).addcmul_(x[..., second], other)
