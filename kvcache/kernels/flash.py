"""A prefill's own tokens on a GPU, through the attention kernels that torch has."""

import torch
import torch.nn.functional as F

from kvcache.layer import Batch, LayerSpec
from quant.kernels import backends

MAX_DIM, DIM_STEP = 256, 8
# SDPA may pick cuDNN, which builds a plan for each new length. A short prompt would not repay it.
MIN_PLAIN_TOKENS = 2048


def can_attend(spec: LayerSpec, queries: torch.Tensor) -> bool:
    """Whether FlashAttention takes this layer, and these queries `[tokens, query_heads, dim]`."""
    return (
        queries.is_cuda
        and queries.dtype in (torch.float16, torch.bfloat16)
        and len(queries) > 0
        and not spec.softcap
        and spec.value_dim <= spec.dim <= MAX_DIM
        and spec.dim % DIM_STEP == 0
        and backends.backend_on(queries.device) == backends.TRITON
        and torch.backends.cuda.is_flash_attention_available()
        and torch.backends.cuda.flash_sdp_enabled()
    )


def is_plain(spec: LayerSpec, batch: Batch, tokens: int) -> bool:
    """Whether the sequences are long and equally so, and need no mask but the causal one."""
    count = tokens // len(batch.lengths)
    is_even = batch.counts is not None and set(batch.counts) == {tokens / len(batch.lengths)}
    return is_even and count >= MIN_PLAIN_TOKENS and _reach(spec, count) is None


def attend_plainly(
    sequences: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float
) -> torch.Tensor:
    """For a batch that `is_plain`. The shapes are those of `attend_prefill`."""
    q, k, v = (
        x.unflatten(0, (sequences, -1)).transpose(1, 2)
        for x in (queries, keys, _as_wide(values, keys))
    )
    out = F.scaled_dot_product_attention(
        q, k, v, is_causal=True, scale=scale, enable_gqa=q.shape != k.shape
    )
    return out.transpose(1, 2).flatten(0, 1)[..., : values.shape[2]].contiguous()


def attend(
    spec: LayerSpec,
    batch: Batch,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """As `attend_to_own`, for sequences of any lengths."""
    most = batch.max_tokens
    reach = _reach(spec, most)
    # `varlen_attn` wraps this operator, but its keywords differ between torch's versions.
    out, log_sums, *_ = torch.ops.aten._flash_attention_forward(
        *(queries, keys, _as_wide(values, keys), batch.offsets, batch.offsets, most, most),
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        window_size_left=-1 if reach is None else reach,
        window_size_right=0,
    )
    out, log_sums = out[..., : values.shape[2]].contiguous(), log_sums.T.contiguous()
    if batch.counts is None or sum(batch.counts) < len(queries):
        is_padding = (torch.arange(len(out), device=out.device) >= batch.offsets[-1:])[:, None]
        out.masked_fill_(is_padding[..., None], 0)
        log_sums.masked_fill_(is_padding, -torch.inf)
    return out, log_sums


def _reach(spec: LayerSpec, count: int) -> int | None:
    """How many earlier tokens a query sees, or None if no window hides one of `count` tokens."""
    return spec.window - 1 if spec.window and spec.window < count and not spec.is_chunked else None


def _as_wide(values: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    missing = keys.shape[2] - values.shape[2]
    return F.pad(values, (0, missing)) if missing else values
