"""Lends SGLang's drafters the target's embedding and head, when those are tiled or packed."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from sglang.srt.runtime_context import get_parallel

from accel.sglang.cpu import weights


def share_tables(original: Callable[[Any], None], drafter: Any) -> None:
    """Around EAGLE's `init_lm_head`, which hands the drafter the `.weight` of each table.

    Ours have none. They lend an empty one, and the layer that takes it gets their kernel.
    """
    target, device = drafter.target_worker.model_runner.model, drafter.device
    lenders = []
    # One at a time, since under LoRA a tied head shares its parameters with the embedding.
    for layer in _tables(target):
        if not hasattr(layer, "weight"):
            layer.weight = torch.nn.Parameter(torch.empty(0, device=device), requires_grad=False)
            lenders.append(layer)
    original(drafter)
    for layer in _tables(drafter.draft_runner.model):
        for lender in lenders:
            if layer is not lender and getattr(layer, "weight", None) is lender.weight:
                layer.quant_method = lender.quant_method
                del layer.weight
    for layer in lenders:
        del layer.weight


def tile_eagle(result: None, drafter: Any) -> None:
    _tile(drafter.draft_runner.model, drafter.target_worker.model_runner.model)


def tile_dflash(result: None, worker: Any, *args: Any, **kwargs: Any) -> None:
    _tile(worker.draft_model, worker.model_runner.model)


def top_tokens(
    worker: Any, *, hidden_states: torch.Tensor, lm_head: Any, **kwargs: Any
) -> torch.Tensor:
    """DFLASH's drafts `[n]` for `hidden_states` `[n, hidden]`. SGLang's own needs a single rank."""
    logits: torch.Tensor = lm_head.quant_method.apply(lm_head, hidden_states, None)
    if (group := get_parallel().tp_group).world_size > 1:
        logits = group.all_gather(logits, dim=-1)
    return logits[:, : lm_head.org_vocab_size].argmax(1)


def _tile(drafter: Any, target: Any) -> None:
    """Tiling frees a dense weight, so it must spare those that the target still uses."""
    borrowed = {id(parameter) for parameter in target.parameters()}
    own = [
        layer
        for layer in drafter.modules()
        if hasattr(layer, "quant_method") and id(getattr(layer, "weight", None)) not in borrowed
    ]
    weights.tile(torch.nn.ModuleList(own))


def _tables(model: Any) -> list[Any]:
    return [layer for layer in model.modules() if isinstance(layer, VocabParallelEmbedding)]
