"""The attention function that a loaded model's stock layers call."""

from typing import Any

import torch
import torch.nn.functional as F
from transformers import AttentionInterface

from accel.hf.batch import ForwardBatch, current_batch
from accel.hf.latent import attend_latent
from accel.hf.runtime import Runtime
from accel.probe.attention import Use
from accel.probe.trace import first_input
from kvcache.calibration.observed import AttentionInputs
from kvcache.kernels import Rotary

# No mask function has this name, so transformers builds no mask.
NAME = "accel"


@torch.compiler.disable
def attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None = None,
    s_aux: torch.Tensor | None = None,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    """Takes `[rows, their heads, columns, dim]`, and gives `[rows, columns, query_heads, dim]`.

    The cache hands K and V through, so they are the new tokens' alone. `s_aux` is the logits of
    learned sinks, `[query_heads]`. The probe has recorded the other options.
    """
    batch = current_batch()
    use, wanted = batch.next_use(), query.shape[2]
    # Gemma 4's layers that store nothing get only the queries whose logits are kept.
    if wanted < batch.columns:
        query = F.pad(query, (0, 0, batch.columns - wanted, 0))
    queries, keys, values = batch.heads(query), batch.heads(key), batch.heads(value)
    out = batch.cells(
        (attend_latent if use.expansion else attend)(batch, use, queries, keys, values, s_aux)
    )
    return out if wanted == batch.columns else out[:, -wanted:], None


def attend(
    batch: ForwardBatch,
    use: Use,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    sink_logits: torch.Tensor | None = None,
    rope: Rotary | None = None,
) -> torch.Tensor:
    """Each tensor is contiguous `[tokens, its heads, dim]`, at the model's own head size.

    With a `rope`, the queries and keys have not been rotated yet.
    """
    store, value_dim = batch.cache.store, values.shape[2]
    spec, device = store.specs[use.layer], store.devices[use.layer]
    if rope and (queries.device != device or keys.shape[2] != spec.dim):
        rope.apply_(queries, keys)
        rope = None
    if queries.device != device:
        # A layer that shares K and V may lie on another device than they do.
        moved = [x.to(device, batch.runtime.dtype_on(device)) for x in (queries, keys, values)]
        sinks = None if sink_logits is None else sink_logits.to(device)
        return attend(batch, use, moved[0], moved[1], moved[2], sinks).to(queries)
    if keys.shape[2] != spec.dim or value_dim != spec.value_dim:
        queries, keys = (F.pad(x, (0, spec.dim - x.shape[2])) for x in (queries, keys))
        values = F.pad(values, (0, spec.value_dim - value_dim))
    writes = use.is_first if batch.mode == "decode" else use.is_last
    out = store.attend(use.layer, queries, keys, values, use.scale, sink_logits, writes, rope)
    if batch.is_watched:
        batch.show(use, AttentionInputs(queries, keys, values, batch.attention_input()))
    return out if value_dim == spec.value_dim else out[..., :value_dim].contiguous()


def watch_inputs(runtime: Runtime) -> None:
    """Makes each attention module record its input, which scorers read."""
    for name in {use.module for use in runtime.anatomy.uses}:
        if _keep_input not in (module := runtime.module(name))._forward_pre_hooks.values():
            module.register_forward_pre_hook(_keep_input, with_kwargs=True)


@torch.compiler.disable
def _keep_input(module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    current_batch().hidden = first_input(arguments, keywords)


AttentionInterface.register(NAME, attention)
