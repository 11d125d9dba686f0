"""The tables that a block drafter shares with SGLang's model: the embedding and the head."""

from typing import Any

from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from sglang.srt.runtime_context import get_parallel

from accel.errors import AccelError
from accel.io.packing_config import HEAD
from accel.sglang import packed_layers
from accel.sglang.cpu.weights import Tiled
from accel.sglang.modules import body_of
from accel.sglang.packed_method import Packed
from quant.weights import Weight


def tables(model: Any) -> tuple[Weight, Weight]:
    """The embedding, without any scale of the model's, and the head. Every rank must call this."""
    embedding = getattr(body_of(model)[0], "embed_tokens", None)
    head = next((m.lm_head for m in model.modules() if hasattr(m, "lm_head")), None)
    if embedding is None or head is None:
        raise AccelError(
            f"a drafter finds no embedding and head in SGLang's {type(model).__name__}; "
            "use --draft ngram"
        )
    # A drafter knows nothing of adapters.
    embedding, head = (getattr(layer, "base_layer", layer) for layer in (embedding, head))
    table = _unsharded(embedding, packed_layers.EMBEDDING, model)
    return table, table if head is embedding else _unsharded(head, HEAD, model)


def _unsharded(layer: Any, name: str, model: Any) -> Weight:
    """A single rank shares the model's matrix; several ranks gather their shards."""
    weight, method = getattr(layer, "weight", None), getattr(layer, "quant_method", None)
    if isinstance(method, Tiled):
        shard = method.parts[0]
    elif isinstance(method, Packed):
        norm = model.model.norm.weight
        return model.accel_files.weight(name, norm.device, norm.dtype)
    elif weight is not None and weight.element_size() in (2, 4) and weight.is_floating_point():
        shard = Weight(weight.data)
    else:
        raise AccelError("a drafter cannot use a quantized embedding or output head")
    if not isinstance(layer, VocabParallelEmbedding) or layer.tp_size == 1:
        return shard
    return Weight(get_parallel().tp_group.all_gather(shard.dense(), dim=0))
