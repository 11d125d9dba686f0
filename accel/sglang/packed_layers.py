"""A packed checkpoint's layers in SGLang's model, on any device.

SGLang gets only the body's quantization config, and never sees the packed tensors. So layers with
third-party quantization keep SGLang's method for them.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.layers.linear import ColumnParallelLinear, RowParallelLinear
from sglang.srt.layers.quantization.base_config import QuantizeMethodBase
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.managers import io_struct
from sglang.srt.runtime_context import get_parallel

from accel.errors import AccelError
from accel.io.checkpoint import Checkpoint
from accel.runtime.packed_weights import PackedFiles
from accel.sglang.modules import join_tied
from accel.sglang.plan import Plan
from quant import kernels
from quant.grids import GROUP
from quant.weights import Weight

NamedTensor = tuple[str, torch.Tensor]
EMBEDDING = "model.embed_tokens"
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class Packed(QuantizeMethodBase):
    """A layer that runs on our kernels. `parts` has a matrix for each fused projection.

    A rank's columns may start `lead` inputs into a group. `width` includes vocabulary padding.
    """

    def __init__(self, parts: list[Weight], lead: int = 0, width: int = 0) -> None:
        self.parts, self._lead, self._width = parts, lead, width

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """`x` is `[tokens, inputs]`. `bias` is ignored, since the parts hold it."""
        outs = kernels.linears(F.pad(x, (self._lead, 0)) if self._lead else x, self.parts)
        out = torch.cat(outs, -1) if len(outs) > 1 else outs[0]
        return F.pad(out, (0, self._width - out.shape[-1])) if self._width > out.shape[-1] else out

    def embedding(self, layer: Any, ids: torch.Tensor) -> torch.Tensor:
        """`ids` is `[tokens]`."""
        return self.parts[0].rows(ids)

    def attach_bias(self, layer: Any, sizes: list[int]) -> None:
        """Give the parts views of the layer's bias, which follow its loading and updates."""
        # Row-parallel outputs are summed over ranks, so only the first rank adds the bias.
        adds_bias = isinstance(layer, ColumnParallelLinear) or get_parallel().tp_rank == 0
        if adds_bias and getattr(layer, "bias", None) is not None:
            for part, bias in zip(self.parts, layer.bias.data.split(sizes), strict=True):
                part.bias = bias


class Loading:
    """Hooks that load a packed checkpoint."""

    def __init__(self, plan: Plan) -> None:
        self._checkpoint = Checkpoint(plan.model, Path(plan.model), chosen=plan.methods.weights)
        # A drafter of SGLang's own loads after the target, from other files.
        self._is_loaded = False

    @functools.cached_property
    def files(self) -> PackedFiles:
        if self._checkpoint.packing is None:
            raise AccelError(f"{self._checkpoint.name} is no longer a packed checkpoint")
        return PackedFiles(self._checkpoint.weight_files(), self._checkpoint.packing)

    def create_nothing(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Around `create_weights`: do not allocate a dense weight for a packed layer."""
        layer, packing = kwargs.get("layer") or args[1], self.files.packing
        if isinstance(layer, VocabParallelEmbedding):
            is_packed = isinstance(layer, ParallelLMHead) or EMBEDDING in packing.modules
        else:
            is_packed = packing.has_layers
        is_empty = is_packed and not self._is_loaded
        with torch.device("meta" if is_empty else torch.get_default_device()):
            return original(*args, **kwargs)

    def read(
        self, tensors: Iterable[NamedTensor], loader: Any, model_config: Any, model: Any
    ) -> Iterator[NamedTensor]:
        """After `_get_all_weights`: load the packed layers, and leave SGLang the other tensors."""
        if self._is_loaded:
            return iter(tensors)
        self._is_loaded = True
        join_tied(model)
        norm = model.model.norm.weight
        for name, layer in model.named_modules():
            parent, dot, leaf = name.rpartition(".")
            names = [parent + dot + part for part in _FUSED.get(leaf, (leaf,))]
            if names[0] in self.files.packing.modules:
                layer.quant_method = self._method(layer, names, (norm.device, norm.dtype))
                del layer.weight
        model.accel_files = self.files
        # SGLang reads every safetensors file in the folder, the bundle's other parts too.
        return (pair for pair in tensors if pair[0] in self.files and not self.files.owns(pair[0]))

    def _method(self, layer: Any, names: list[str], place: tuple[Any, Any]) -> Packed:
        rank, ranks = get_parallel().tp_rank, get_parallel().tp_size
        if isinstance(layer, VocabParallelEmbedding):
            shard = layer.shard_indices
            if not (rows := range(shard.org_vocab_start_index, shard.org_vocab_end_index)):
                raise AccelError(f"the vocabulary is too small for {ranks} ranks")
            return Packed([self.files.weight(names[0], *place, rows)], width=len(layer.weight))
        lead, sizes = 0, [layer.output_size]
        if isinstance(layer, RowParallelLinear):
            start = rank * layer.input_size_per_partition
            lead = start % GROUP
            columns = range(start - lead, start + layer.input_size_per_partition)
            parts = [self.files.weight(names[0], *place, columns=columns)]
        else:
            parts, sizes = [], layer.output_partition_sizes
            for name, size in zip(names, sizes, strict=True):
                # With fewer KV heads than ranks, neighbours share one.
                first = rank * (self.files.packing.modules[name].outputs // size) // ranks * size
                parts.append(self.files.weight(name, *place, range(first, first + size)))
        method = Packed(parts, lead)
        method.attach_bias(layer, sizes)
        return method


def unpadded(model_config: Any, *args: Any) -> Any:
    """A hook. On a CPU, SGLang would otherwise zero-pad heads and channels for its kernels."""
    return model_config


def refuse_update(reply: str, *unused: Any) -> Any:
    """A hook that answers a request to write weights, with the class that `reply` names."""
    message = "accel: packed weights cannot be updated"
    return getattr(io_struct, reply)(success=False, message=message)
