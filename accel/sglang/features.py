"""What a block drafter takes from SGLang's model: some layers' outputs, and its two tables."""

from typing import Any

from sglang.srt.runtime_context import get_parallel

from accel import draft_sources
from accel.drafter_files import DrafterFiles
from accel.errors import AccelError
from accel.options import LOOKUP
from accel.packed.description import HEAD
from accel.sglang import packed
from accel.sglang.cpu.weights import Tiled
from drafters.interface import Source
from drafters.lookup import Lookup
from quant.weights import Weight


def capture(drafter: str, runner: Any) -> None:
    """A hook. It runs before graphs are captured, so that they put the features out too."""
    model, layer_ids = runner.model, list(DrafterFiles.find(drafter).shape.layer_ids)
    # Qwen2 has only the second, which means the same.
    choose = getattr(model, "set_dflash_layers_to_capture", None)
    (choose or model.set_eagle3_layers_to_capture)(layer_ids)


def sources(drafter: str | None, model: Any) -> dict[str, Source]:
    """Every rank must call this, and only the first one drafts."""
    if drafter is None:
        return {LOOKUP: Lookup}
    embedding, head = model.model.embed_tokens, model.lm_head
    tables = [_whole(embedding, packed.EMBEDDING, model)]
    tables.append(tables[0] if head is embedding else _whole(head, HEAD, model))
    is_first = get_parallel().tp_group.is_first_rank
    return draft_sources.sources(DrafterFiles.find(drafter) if is_first else None, *tables)


def _whole(layer: Any, name: str, model: Any) -> Weight:
    """One rank shares the model's own matrix, and several put theirs together."""
    if isinstance(layer.quant_method, packed.Packed):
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
