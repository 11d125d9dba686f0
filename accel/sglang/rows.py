"""Converts between what SGLang's attention modules pass and the rows that the pool stores."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from accel.errors import AccelError
from kvcache.layer import LayerSpec

_KNOWN_OPTIONS = ("sinks", "q_rope", "k_rope")


class Use(NamedTuple):
    """One attention module's use of the pool.

    Attributes:
        layer: the index of the pool's layer.
        is_first, is_last: its place among the modules that share this layer's K and V.
    """

    layer: int
    is_first: bool = True
    is_last: bool = True


class Rows(NamedTuple):
    """The new tokens, at the pool's head sizes.

    Attributes:
        queries: `[tokens, query_heads, dim]`.
        new: keys and values `[tokens, heads, dim or value_dim]`, unless they are another module's.
        sink_logits: `[query_heads]`, if the heads have learned sinks.
    """

    queries: torch.Tensor
    new: tuple[torch.Tensor, torch.Tensor] | None
    sink_logits: torch.Tensor | None


def rows_of(
    q: torch.Tensor,
    k: torch.Tensor | None,
    v: torch.Tensor | None,
    radix: Any,
    spec: LayerSpec,
    use: Use,
    saves: bool,
    options: Mapping[str, Any],
) -> Rows:
    """`q` is `[tokens, query_heads * dim]` or has its heads apart, as `k` and `v` do.

    In MLA, `options` may hold their rotary channels.
    """
    for name, value in options.items():
        if name not in _KNOWN_OPTIONS and value is not None and value is not False:
            raise AccelError(f"this model's attention takes {name}, which accel's does not")
    queries = _padded(q.reshape(len(q), radix.tp_q_head_num, -1), options.get("q_rope"), spec.dim)
    if not use.is_first:
        return Rows(queries, None, options.get("sinks"))
    if k is None or v is None or not saves:
        raise AccelError("this model writes its cache itself, which accel's pool does not allow")
    keys = _padded(k.reshape(len(k), spec.heads, -1), options.get("k_rope"), spec.dim)
    if spec.is_latent:
        return Rows(queries, (keys, keys), None)
    values = _padded(v.reshape(len(v), spec.heads, -1), None, spec.value_dim)
    return Rows(queries, (keys, values), options.get("sinks"))


def output_of(out: torch.Tensor, radix: Any) -> torch.Tensor:
    """From `[tokens, query_heads, value_dim]` to `[tokens, query_heads * the model's own size]`."""
    return (out if out.shape[2] == radix.v_head_dim else out[..., : radix.v_head_dim]).flatten(1)


def _padded(rows: torch.Tensor, rotary: torch.Tensor | None, dim: int) -> torch.Tensor:
    if rotary is not None:
        rows = torch.cat((rows, rotary.reshape(*rows.shape[:2], -1)), 2)
    return rows if rows.shape[2] == dim else F.pad(rows, (0, dim - rows.shape[2]))
