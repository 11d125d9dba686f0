"""Gives the fused layers the matrices that they use on a composed cache."""

from dataclasses import replace
from typing import Any

from accel.compression.stages.documents import DocumentsPart
from accel.errors import AccelError, explained
from accel.hf.own_layers import layers_of
from accel.hf.runtime import Runtime, runtime_of
from quant.adapted import AdaptedWeight


def install(model: Any, part: DocumentsPart) -> None:
    runtime = runtime_of(model)
    layers_of(model, f"documents={part.method!r}")
    like = (runtime.device, runtime.weight_dtype)
    for index, block in enumerate(runtime.blocks()):
        with explained(f"the adapters for documents do not fit layer {index}", ValueError):
            matrices: dict[str, Any] = {
                name: AdaptedWeight(getattr(block.decoder, name), down.to(*like), up.to(*like))
                for name, (down, up) in part.adapters(index).items()
            }
        block.adapted = replace(block.decoder, **matrices) if matrices else None


def digest_for(runtime: Runtime, method: str) -> str | None:
    """That of the model's adapters, if it has this method's."""
    part = runtime.parts.documents
    if not part or part.method != method or not part.weights:
        return None
    if not all(block.is_intact() for block in runtime.blocks()):
        raise AccelError(f"documents={method!r} does not go with an adapter; merge that first")
    return part.digest
