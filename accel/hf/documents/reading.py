"""Reads a text into a new cache, with progress."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from accel.errors import AccelError
from accel.hf.attention import watch_inputs
from accel.hf.cache import CACHE_KEYWORD, PagedCache
from accel.hf.runtime import Runtime
from kvcache.calibration.observed import AttentionInputs
from kvcache.documents.rows import DocumentWriter


@torch.no_grad()
def read(
    runtime: Runtime,
    ids: Sequence[int],
    on_tokens: Callable[[float], None] = lambda tokens: None,
    writer: DocumentWriter | None = None,
    is_adapted: bool = False,
) -> PagedCache:
    """`on_tokens` gets each layer's share of the tokens that it has read."""

    def observe(layer: int, inputs: AttentionInputs) -> None:
        if writer:
            is_latent = runtime.specs[layer].is_latent
            writer.add(layer, inputs.keys, inputs.keys if is_latent else inputs.values)
        on_tokens(len(inputs.keys) / len(runtime.specs))

    watch_inputs(runtime)
    cache = runtime.empty_cache()
    cache.is_document = is_adapted
    inputs = {CACHE_KEYWORD: cache, "accel_is_prompt": True, "accel_observer": observe}
    runtime.body(input_ids=torch.tensor([ids], device=runtime.device), **inputs)
    return cache


def checked_ids(runtime: Runtime, part: Any, name: str) -> list[int]:
    """From a user's 1-D tensor or list."""
    try:
        ids = torch.as_tensor(part, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise AccelError(f"{name} must be token ids, not a {type(part).__name__}") from None
    if ids.ndim != 1 or (len(ids) and (ids.is_floating_point() or ids.dtype == torch.bool)):
        kind = str(ids.dtype).removeprefix("torch.")
        raise AccelError(f"{name} must be a 1-D tensor of token ids, not {kind} {list(ids.shape)}")
    vocabulary = runtime.model.get_input_embeddings().num_embeddings
    if len(wrong := ids[(ids.long() < 0) | (ids.long() >= vocabulary)]):
        raise AccelError(f"{name} has the id {int(wrong[0])}; ids go from 0 to {vocabulary - 1}")
    return ids.tolist()
