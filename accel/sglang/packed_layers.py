"""A packed checkpoint's layers in SGLang's model, on any device.

SGLang gets only the body's quantization config, and never sees the packed tensors. So layers with
third-party quantization keep SGLang's method for them.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from sglang.srt.layers.linear import RowParallelLinear
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.managers import io_struct
from sglang.srt.runtime_context import get_parallel

from accel.errors import AccelError
from accel.io.checkpoint import Checkpoint
from accel.runtime.packed_weights import PackedFiles
from accel.sglang.marlin import MarlinLayers, Shard
from accel.sglang.modules import join_tied
from accel.sglang.packed_method import Packed
from accel.sglang.plan import Plan
from quant.grids import GROUP

NamedTensor = tuple[str, torch.Tensor]
EMBEDDING = "model.embed_tokens"
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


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
        marlin = MarlinLayers(self.files, *(place := (norm.device, norm.dtype)))
        for name, layer in model.named_modules():
            parent, dot, leaf = name.rpartition(".")
            names = [parent + dot + part for part in _FUSED.get(leaf, (leaf,))]
            if names[0] in self.files.packing.modules:
                layer.quant_method = self._method(layer, names, place, marlin)
                del layer.weight
        marlin.announce()
        model.accel_files = self.files
        # SGLang reads every safetensors file in the folder, the bundle's other parts too.
        return (pair for pair in tensors if pair[0] in self.files and not self.files.owns(pair[0]))

    def _method(
        self, layer: Any, names: list[str], place: tuple[Any, Any], marlin: MarlinLayers
    ) -> Packed:
        if isinstance(layer, VocabParallelEmbedding):
            shard = layer.shard_indices
            if not (rows := range(shard.org_vocab_start_index, shard.org_vocab_end_index)):
                raise AccelError(f"the vocabulary is too small for {get_parallel().tp_size} ranks")
            return Packed([self.files.weight(names[0], *place, rows)], width=len(layer.weight))
        shards = self._shards(layer, names)
        # A group is scaled and rotated as a whole, so a rank holds all of each that it touches.
        own, inputs = shards[0].columns, self.files.packing.shape(names[0])[1]
        margins = (own.start % GROUP, min(-own.stop % GROUP, inputs - own.stop))

        @functools.cache
        def ours() -> Packed:
            wider = range(own.start - margins[0], own.stop + margins[1])
            parts = [self.files.weight(x.name, *place, x.rows, wider) for x in shards]
            return Packed(parts, margins)

        if method := marlin.layer(shards, ours):
            return method
        ours().attach_bias(layer, [len(shard.rows) for shard in shards])
        return ours()

    def _shards(self, layer: Any, names: list[str]) -> list[Shard]:
        rank, ranks = get_parallel().tp_rank, get_parallel().tp_size
        outputs, inputs = self.files.packing.shape(names[0])
        if isinstance(layer, RowParallelLinear):
            size = layer.input_size_per_partition
            return [Shard(names[0], range(outputs), range(rank * size, (rank + 1) * size))]
        shards = []
        for name, size in zip(names, layer.output_partition_sizes, strict=True):
            # With fewer KV heads than ranks, neighbours share one.
            first = rank * (self.files.packing.modules[name].outputs // size) // ranks * size
            shards.append(Shard(name, range(first, first + size), range(inputs)))
        return shards


def unpadded(model_config: Any, *args: Any) -> Any:
    """A hook. On a CPU, SGLang would otherwise zero-pad heads and channels for its kernels."""
    return model_config


def refuse_update(reply: str, *unused: Any) -> Any:
    """A hook that answers a request to write weights, with the class that `reply` names."""
    message = "accel: packed weights cannot be updated"
    return getattr(io_struct, reply)(success=False, message=message)
