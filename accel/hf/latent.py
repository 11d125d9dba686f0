"""Multi-head latent attention (DeepSeek-V2, arXiv 2405.04434), on the stored latent.

A token stores its latent and its rotary key once, for all heads. The matrix that expands the latent
to a head's key is absorbed into the query, and the one for its value into the output.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F

from accel.hf.batch import ForwardBatch
from accel.hf.runtime import Runtime
from accel.probe.attention import Use, padded_size
from kvcache import kernels
from kvcache.calibration.observed import AttentionInputs
from kvcache.kernels.attend import add_sinks_, merge_
from kvcache.kernels.prefill import attend_causally, attend_to_own, may_have_history


class Expansion(NamedTuple):
    """`keys` is `[heads, key_dim without the rotary part, rank]`, `values` `[heads, rank, dim]`."""

    keys: torch.Tensor
    values: torch.Tensor

    def absorb(self, queries: torch.Tensor, dim: int) -> torch.Tensor:
        """`[tokens, heads, key_dim]` as `[tokens, heads, dim]`, to multiply with stored rows."""
        own, rotary = queries.tensor_split([self.keys.shape[1]], 2)
        joined = torch.cat(((own.transpose(0, 1) @ self.keys).transpose(0, 1), rotary), 2)
        return _padded(joined, dim)

    def expand(self, out: torch.Tensor) -> torch.Tensor:
        """Sums of stored rows `[tokens, heads, dim]` as sums of values."""
        latents = out[..., : self.values.shape[1]].transpose(0, 1)
        return (latents @ self.values).transpose(0, 1).contiguous()


def expansion_of(runtime: Runtime, use: Use, like: torch.Tensor) -> Expansion:
    """Read from the module's own output, so that packed weights and adapters count."""
    assert use.expansion
    module, (rank, value_dim) = runtime.module(use.expansion.module), use.expansion[1:]
    derived, key = runtime.weights.derived, vars(module).get("matrix", module)
    if key not in derived:
        heads = runtime.model_spec.layers[use.layer].query_heads
        with torch.no_grad():
            eye = torch.eye(rank, dtype=like.dtype, device=like.device)
            matrix = module(eye).unflatten(1, (heads, -1))
        keys, values = (
            matrix[..., :-value_dim].permute(1, 2, 0),
            matrix[..., -value_dim:].transpose(0, 1),
        )
        derived[key] = Expansion(keys.contiguous(), values.contiguous())
    found: Expansion = derived[key]
    return found


def attend_latent(
    batch: ForwardBatch,
    use: Use,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    sink_logits: torch.Tensor | None,
) -> torch.Tensor:
    """As `attention.attend`. Only a prefill's own tokens use the expanded `keys` and `values`."""
    store, expansion = batch.cache.store, expansion_of(batch.runtime, use, queries)
    layer, tables = store.operands(use.layer)
    spec = layer.spec
    rows = _padded(batch.heads(torch.cat(batch.cache.handed, 3)), spec.dim)
    has_history = batch.mode == "decode" or may_have_history(tables)
    if has_history or batch.is_watched:
        absorbed = expansion.absorb(queries, spec.dim)
    if batch.is_watched:
        batch.show(use, AttentionInputs(absorbed, rows, rows, batch.attention_input()))
    if batch.mode == "decode":
        return expansion.expand(
            store.attend(use.layer, absorbed, rows, rows, use.scale, sink_logits)
        )

    heads, value_dim = values.shape[1:]
    queries, keys, values = (_padded(x, padded_size(x.shape[2])) for x in (queries, keys, values))
    own = replace(spec, heads=heads, dim=keys.shape[2], value_dim=values.shape[2], is_latent=False)
    operands = (own, tables, queries, keys, values, use.scale)
    if not has_history and sink_logits is None:
        store.write(use.layer, rows, rows)
        return attend_causally(*operands)[..., :value_dim].contiguous()
    out, log_sums = attend_to_own(*operands)
    out = out[..., :value_dim].contiguous()
    if has_history:
        history, sums = kernels.attend_partly(layer, tables, absorbed, use.scale, written=False)
        merge_(out, log_sums, expansion.expand(history), sums)
    if sink_logits is not None:
        add_sinks_(out, log_sums, sink_logits)
    store.write(use.layer, rows, rows)
    return out


def _padded(rows: torch.Tensor, dim: int) -> torch.Tensor:
    return rows.contiguous() if rows.shape[2] == dim else F.pad(rows, (0, dim - rows.shape[2]))
