"""Gives the fused layers the matrices that they use on a composed cache."""

from typing import Any

from accel.compression.stages.documents import DocumentsPart
from accel.errors import AccelError
from accel.hf.own_layers import layers_of
from accel.hf.runtime import Runtime, runtime_of


def install(model: Any, part: DocumentsPart) -> None:
    runtime = runtime_of(model)
    layers_of(model, f"documents={part.method!r}")
    for index, block in enumerate(runtime.blocks()):
        block.adapted, block.reading = (
            part.applied(index, block.decoder, runtime.device, runtime.weight_dtype, is_reading)
            for is_reading in (False, True)
        )


def digest_for(runtime: Runtime, method: str) -> str | None:
    """That of the model's adapters, if it has this method's."""
    part = runtime.parts.documents
    if not part or part.method != method or not part.weights:
        return None
    if not all(block.is_intact() for block in runtime.blocks()):
        raise AccelError(f"documents={method!r} does not go with an adapter; merge that first")
    if other := runtime.bypasses_adapters:
        raise AccelError(f"documents={method!r} does not go with {other}; turn one off with 'none'")
    return part.digest
