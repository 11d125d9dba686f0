"""What a block drafter takes from SGLang's model: some layers' outputs, and its two tables."""

from typing import Any

from sglang.srt.runtime_context import get_parallel

from accel.errors import AccelError
from accel.io.packing_config import HEAD
from accel.sglang import packed_layers
from accel.sglang.cpu.weights import Tiled
from quant.weights import Weight


def capture(layer_ids: list[int], runner: Any) -> None:
    """A hook. It runs before graphs are captured, so that they put the features out too."""
    model = runner.model
    # Qwen2 has only the second, which means the same.
    choose = getattr(model, "set_dflash_layers_to_capture", None)
    (choose or model.set_eagle3_layers_to_capture)(layer_ids)


def tables(model: Any) -> tuple[Weight, Weight]:
    """The embedding and the head. Every rank must call this."""
    embedding, head = model.model.embed_tokens, model.lm_head
    whole = _whole(embedding, packed_layers.EMBEDDING, model)
    return whole, whole if head is embedding else _whole(head, HEAD, model)


def _whole(layer: Any, name: str, model: Any) -> Weight:
    """One rank shares the model's own matrix, and several put theirs together."""
    if isinstance(layer.quant_method, packed_layers.Packed):
        norm = model.model.norm.weight
        whole: Weight = model.accel_files.weight(name, norm.device, norm.dtype)
        return whole
    if isinstance(layer.quant_method, Tiled):
        own = layer.quant_method.parts[0]
    elif (
        hasattr(layer, "weight")
        and layer.weight.element_size() in (2, 4)
        and layer.weight.is_floating_point()
    ):
        own = Weight(layer.weight.data)
    else:
        raise AccelError("a drafter cannot use a quantized embedding or output head")
    if get_parallel().tp_size == 1:
        return own
    return Weight(get_parallel().tp_group.all_gather(own.dense(), dim=0))
