"""Top-k selection of the tokens that each head keeps."""

import torch

from kvcache.descriptors import accel_select
from quant.kernels import backends
from quant.native import BACKEND_IDS, REFERENCE, span


def select(
    priorities: torch.Tensor, count: int, threshold: float = -torch.inf
) -> tuple[torch.Tensor, torch.Tensor]:
    """Keeps each row's `count` highest priorities, among those that reach the threshold.

    Ties go to the later token. Attention ignores the order of old tokens, so survivors move as
    little as possible: those past the new end fill the gaps before it, in order.

    Args:
        priorities: float32 `[..., candidates]`, contiguous, without NaN or minus zero.

    Returns:
        Int32 `order` `[..., candidates]` and `kept` `[...]`. Slot j gets the candidate `order[j]`,
        and `order[j] == j` from `kept` on.
    """
    if not 0 <= count <= priorities.shape[-1]:
        raise ValueError(f"cannot keep {count} of {priorities.shape[-1]} tokens")
    backend = backends.backend_on(priorities.device)
    if backend == REFERENCE:
        return _reference(priorities, count, threshold)
    order = torch.empty_like(priorities, dtype=torch.int32)
    kept = order.new_empty(priorities.shape[:-1])
    if backend == backends.TRITON:
        from kvcache.kernels.gpu import eviction

        eviction.plan_select(priorities, count, threshold, order, kept).run()
    else:
        order_out, kept_out = span(order, torch.int32), span(kept, torch.int32)
        accel_select(BACKEND_IDS[backend], span(priorities), count, threshold, order_out, kept_out)
    return order, kept


def _reference(
    priorities: torch.Tensor, count: int, threshold: float
) -> tuple[torch.Tensor, torch.Tensor]:
    size = priorities.shape[-1]
    kept = (priorities >= threshold).sum(-1, keepdim=True).clamp(max=count)
    stays = priorities.argsort(stable=True).argsort() >= size - kept
    places = torch.arange(size, device=priorities.device).expand_as(priorities)
    order = places.clone()
    order[~stays & (places < kept)] = places[stays & (places >= kept)]
    return order.int(), kept[..., 0].int()
