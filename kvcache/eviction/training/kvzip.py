"""KVzip+, KVzap's target: a token's largest contribution while the model repeats the text."""

import torch

QUERY_BLOCK = 128
# Lower scores all mean "unimportant", and fitting them would waste the scorer's capacity.
FLOOR = -16.0


def value_metrics(output: torch.Tensor, query_heads: int) -> torch.Tensor:
    """WᵀW `[query_heads, dim, dim]` of the heads in `output` `[hidden, query_heads * dim]`."""
    parts = output.float().unflatten(1, (query_heads, -1)).transpose(0, 1)
    return parts.mT @ parts


def scores(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    hidden: torch.Tensor,
    scale: float,
    metrics: torch.Tensor,
    first: range,
    second: range,
) -> torch.Tensor:
    """`[len(first), heads]`: the log of the largest attention weight · ‖W v‖ / ‖x‖.

    Args:
        queries: `[tokens, query_heads, dim]`.
        keys, values: `[tokens, heads, dim]`.
        hidden: `[tokens, hidden]`, attention's input.
        metrics: from `value_metrics`.
        first, second: the positions of the text and of its repetition.
    """
    heads, text = keys.shape[1], slice(first.start, first.stop)
    log_sizes = hidden.float().norm(dim=1).clamp(min=1e-20).log()
    best = keys.new_full((len(metrics), len(first)), -torch.inf, dtype=torch.float32)
    for start in second[::QUERY_BLOCK]:
        span = slice(start, min(second.stop, start + QUERY_BLOCK))
        logits = causal_logits(queries, keys, scale, span)
        weights = logits.log_softmax(-1)[..., text].sub_(log_sizes[span, None])
        best = best.maximum(weights.amax(1))
    rows = values[text].float().transpose(0, 1).repeat_interleave(len(metrics) // heads, 0)
    best += ((rows @ metrics) * rows).sum(-1).clamp(min=1e-30).log() / 2
    return best.unflatten(0, (heads, -1)).amax(1).T.clamp(min=FLOOR)


def causal_logits(
    queries: torch.Tensor, keys: torch.Tensor, scale: float, span: slice
) -> torch.Tensor:
    """`[query_heads, n, span.stop]` for the n queries at `span`. Shapes as in `scores`."""
    block = (queries[span].float() * scale).transpose(0, 1)
    count = block.shape[1]
    grouped = block.reshape(keys.shape[1], -1, keys.shape[2])
    logits = (grouped @ keys[: span.stop].float().permute(1, 2, 0)).view(len(block), count, -1)
    logits[..., span] += logits.new_full((count, count), -torch.inf).triu(1)
    return logits
