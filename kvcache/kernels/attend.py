"""Causal attention on pages.

The new token at position i reads token j from the residual window when `j < sinks`, or when
`i - j < recent` and the residual window still has it; otherwise it reads j from the pool. Since
only positions decide, a block of tokens gives the same result as single steps, and so does each
path of a tree.

On pages of 4 and 2 bits, the native back ends round the query, and each page's weights, to 8 bits.
The Triton back ends multiply in 8 or 16 bits, unless the pages are float32.
"""

import itertools

import torch

from kvcache.descriptors import accel_attend
from kvcache.kernels.read import stored_rows
from kvcache.layer import Batch, Layer
from quant.kernels import backends
from quant.native import BACKEND_IDS, REFERENCE, span

# The reference works in tiles of this many keys and queries.
REFERENCE_KEYS = 1024
REFERENCE_QUERIES = 256


def attend(layer: Layer, batch: Batch, queries: torch.Tensor, scale: float) -> torch.Tensor:
    """Attention for new tokens already written; at most 32 per sequence with a residual window.

    Args:
        queries: `[tokens, query_heads, dim]`, after RoPE, contiguous. Query head q reads KV head
            `q // (query_heads // heads)`.

    Returns:
        `[tokens, query_heads, value_dim]`, in the model's basis.
    """
    return _attend(layer, batch, queries, scale, True, None)


def attend_partly(
    layer: Layer, batch: Batch, queries: torch.Tensor, scale: float, *, written: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """As `attend`, for merging with attention to other tokens.

    Args:
        queries: `[tokens, query_heads, dim]`.
        written: whether the new tokens are in the pages. If not, only their history is read.

    Returns:
        The output, and the log of each softmax's denominator, float32 `[tokens, query_heads]`.
        A query that sees no token gets zeros and minus infinity.
    """
    log_sums = queries.new_empty(queries.shape[:2], dtype=torch.float32)
    return _attend(layer, batch, queries, scale, written, log_sums), log_sums


def merge_(
    out: torch.Tensor, log_sums: torch.Tensor, other: torch.Tensor, other_log_sums: torch.Tensor
) -> None:
    """Merges attention to other tokens into `out` `[..., dim]` and `log_sums` `[...]`."""
    torch.logaddexp(log_sums, other_log_sums, out=log_sums)
    share = torch.where(other_log_sums.isneginf(), 0, (other_log_sums - log_sums).exp())
    out.lerp_(other, share.unsqueeze(-1).to(out.dtype))


def add_sinks_(out: torch.Tensor, log_sums: torch.Tensor, sink_logits: torch.Tensor) -> None:
    """Lets each head also attend to a learned sink, whose value is zero, as in gpt-oss.

    Args:
        out, log_sums: from `attend_partly`.
        sink_logits: `[query_heads]`.
    """
    out *= (log_sums - sink_logits).sigmoid().unsqueeze(-1)


def _attend(
    layer: Layer,
    batch: Batch,
    queries: torch.Tensor,
    scale: float,
    written: bool,
    log_sums: torch.Tensor | None,
) -> torch.Tensor:
    spec, query_heads = layer.spec, queries.shape[1]
    spec.check_queries(queries)
    backend = backends.backend_on(queries.device)
    if backend == backends.TRITON:
        from kvcache.kernels.gpu import operators

        return operators.attend(layer, batch, operators.NewRows(queries), scale, written, log_sums)
    if backend == REFERENCE:
        out, sums = _reference(layer, batch, queries.float() * scale, written)
        if log_sums is not None:
            log_sums.copy_(sums)
        return out.to(queries.dtype)
    out = queries.new_empty(len(queries), query_heads, spec.value_dim)
    accel_attend(
        BACKEND_IDS[backend],
        layer.descriptor,
        batch.descriptor,
        span(queries),
        query_heads // spec.heads,
        scale,
        written,
        span(out),
        span(log_sums),
    )
    return out


def _reference(
    layer: Layer, batch: Batch, queries: torch.Tensor, written: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    spec, fmt = layer.spec, layer.spec.format
    queries = queries.unflatten(1, (spec.heads, -1))
    out = queries.new_zeros(*queries.shape[:-1], spec.value_dim)
    log_sums = queries.new_full(queries.shape[:-1], -torch.inf)
    residual_starts = batch.residual_starts.tolist()

    for sequence, head, length, tokens in batch.runs():
        count, lineage = tokens.stop - tokens.start, batch.lineage(tokens)
        positions = length + batch.depths(tokens)
        for first in range(0, count, REFERENCE_QUERIES):
            last = min(count, first + REFERENCE_QUERIES)
            rows = (slice(tokens.start + first, tokens.start + last), head)
            i = positions[first:last, None]
            oldest = int(spec.oldest_seen(i[0]))
            stored = torch.arange(oldest, max(oldest, length + last * written), device=i.device)

            parts = itertools.product(stored.split(REFERENCE_KEYS), (True, False))
            for slots, from_residual in parts:
                is_new, new = slots >= length, (slots - length).clamp(min=0)
                j = positions[new].where(is_new, slots)
                is_recent = (i - j < fmt.recent) & (j >= residual_starts[sequence][head])
                in_residual = (j < fmt.sinks) | is_recent
                seen = (in_residual == from_residual) & (j <= i) & (j >= spec.oldest_seen(i))
                if lineage is not None:
                    seen &= ~is_new | lineage[first:last, new]
                needed = seen.any(0)
                if not needed.any():
                    continue
                places = (j[needed], from_residual, slots[needed])
                keys, values = stored_rows(layer, batch, sequence, head, *places)
                keys = spec.transform.keys.restore(keys, head)
                values = spec.transform.values.restore(values, head)
                logits = queries[rows] @ keys.T
                if spec.softcap:
                    logits = spec.softcap * (logits / spec.softcap).tanh()
                logits = logits.masked_fill(~seen[:, None, needed], -torch.inf)
                sums = logits.logsumexp(-1)
                weights = (logits - sums.nan_to_num(neginf=0)[..., None]).exp()
                merge_(out[rows], log_sums[rows], weights @ values, sums)
    return out.flatten(1, 2), log_sums.flatten(1, 2)
