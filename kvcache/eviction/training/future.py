"""The target of KVpop: the attention that a token gets after it has left the window."""

import torch

from kvcache.eviction.training.kvzip import QUERY_BLOCK, causal_logits

FLOOR = 1e-12


def scores(queries: torch.Tensor, keys: torch.Tensor, scale: float, window: int) -> torch.Tensor:
    """`[heads, tokens]`: the log of its mean, maximised over the group's query heads.

    Only one block of the attention map exists at a time.

    Args:
        queries: `[tokens, query_heads, dim]`.
        keys: `[tokens, heads, dim]`.
    """
    tokens, heads, _ = keys.shape
    totals = keys.new_zeros(queries.shape[1], tokens, dtype=torch.float32)
    for start in range(window, tokens, QUERY_BLOCK):
        span = slice(start, min(tokens, start + QUERY_BLOCK))
        weights = causal_logits(queries, keys, scale, span).softmax(-1)
        totals[:, : span.stop] += weights.tril_(start - window).sum(1)
    counts = (tokens - window - torch.arange(tokens, device=keys.device)).clamp(min=1)
    return (totals / counts).unflatten(0, (heads, -1)).amax(1).clamp(min=FLOOR).log()
