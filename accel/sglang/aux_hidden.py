"""A block drafter's inputs from SGLang's model: aux hidden states, the embedding and the head."""

from typing import Any

from sglang.srt.runtime_context import get_parallel

from accel.errors import AccelError
from accel.io.packing_config import HEAD
from accel.sglang import packed_layers
from accel.sglang.cpu.weights import Tiled
from quant.weights import Weight


def capture(layer_ids: list[int], runner: Any) -> None:
    """A hook. It runs before CUDA graph capture, so that graphs output the aux hidden states."""
    model = runner.model
    # Qwen2 has only the EAGLE-3 method, which is equivalent.
    choose = getattr(model, "set_dflash_layers_to_capture", None)
    (choose or model.set_eagle3_layers_to_capture)(layer_ids)


def tables(model: Any) -> tuple[Weight, Weight]:
    """The embedding and the head. Every rank must call this."""
    embedding, head = model.model.embed_tokens, model.lm_head
    table = _unsharded(embedding, packed_layers.EMBEDDING, model)
    return table, table if head is embedding else _unsharded(head, HEAD, model)


def _unsharded(layer: Any, name: str, model: Any) -> Weight:
    """A single rank shares the model's matrix; several ranks gather their shards."""
    weight = getattr(layer, "weight", None)
    if isinstance(layer.quant_method, Tiled):
        shard = layer.quant_method.parts[0]
    elif isinstance(layer.quant_method, packed_layers.Packed):
        norm = model.model.norm.weight
        return model.accel_files.weight(name, norm.device, norm.dtype)
    elif weight is not None and weight.element_size() in (2, 4) and weight.is_floating_point():
        shard = Weight(weight.data)
    else:
        raise AccelError("a drafter cannot use a quantized embedding or output head")
    if get_parallel().tp_size == 1:
        return shard
    return Weight(get_parallel().tp_group.all_gather(shard.dense(), dim=0))
