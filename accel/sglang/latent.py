"""SGLang's multi-head latent attention on our pool, with the rows of `accel.hf.latent`.

Its absorbed form is plain attention on one shared head, which our backend takes as it is. A prefill
without history uses the expanded heads instead, at under a third of the arithmetic.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.model_executor.runner_utils.prefill_graph import is_in_prefill_graph_scope
from sglang.srt.models.deepseek_common.attention_forward_methods import AttnForwardMethod
from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA

from accel.probe.attention import padded_size
from accel.sglang import BLOCKS_BACKEND, NAME, modules, reference
from accel.sglang.backend import Backend
from accel.sglang.plan import Plan
from accel.sglang.rows import output_of
from kvcache import kernels
from kvcache.kernels.prefill import attend_causally

Handler = Callable[[Any, Any], Any]


def handler_for(stock: Handler, registry: type, name: str) -> Handler:
    """After SGLang has looked up what chooses the form of attention for a backend's name."""
    return partial(_choose, stock) if name in (NAME, BLOCKS_BACKEND, "torch_native") else stock


def _choose(stock: Handler, module: Any, forward_batch: Any) -> Any:
    backend = get_attn_backend()
    can_expand = (
        isinstance(backend, Backend)
        # Subclasses add gates and scales of their own.
        and type(module) is DeepseekV2AttentionMLA
        # A scored prompt's later steps have history, which `forward_batch` does not show.
        and backend.mode == "prefill"
        and not backend.batches[0].has_history
        # Eviction scores the absorbed queries.
        and not backend.score_buffer
        and not is_in_prefill_graph_scope()
    )
    return stock(module, forward_batch) if can_expand else AttnForwardMethod.MLA


def write(
    original: Callable[..., None],
    module: Any,
    projected: torch.Tensor,
    latent: torch.Tensor,
    rotary: torch.Tensor,
    forward_batch: Any,
) -> None:
    """The expanded form's write, of `latent` `[tokens, rank]` and `rotary` `[tokens, 1, dim]`."""
    if not isinstance(backend := get_attn_backend(), Backend):
        original(module, projected, latent, rotary, forward_batch)
        return
    index = _index_of(backend, module)
    rows = _aligned(torch.cat((latent[:, None], rotary), 2))
    kernels.write(backend.pool.layers[index], backend.batches[index], rows, rows)


def attend_expanded(
    original: Callable[..., Any],
    module: Any,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The tensors are `[tokens, heads, dim]`. Returns the module's output."""
    if not isinstance(backend := get_attn_backend(), Backend):
        return original(module, queries, keys, values, *args, **kwargs)
    index, radix = _index_of(backend, module), module.attn_mha
    queries, keys, values = map(_aligned, (queries, keys, values))
    (_, heads, dim), stored = keys.shape, backend.pool.layers[index].spec
    spec = replace(stored, heads=heads, dim=dim, value_dim=values.shape[2], is_latent=False)
    out = attend_causally(spec, backend.batches[index], queries, keys, values, radix.scaling)
    return module.o_proj(output_of(out, radix))[0]


def _aligned(rows: torch.Tensor) -> torch.Tensor:
    missing = padded_size(rows.shape[2]) - rows.shape[2]
    return F.pad(rows, (0, missing)) if missing else rows.contiguous()


def _index_of(backend: Backend, module: Any) -> int:
    index: int = backend.token_to_kv_pool.layers.uses[module.attn_mqa].layer
    return index


class _InHalves(torch.nn.Module):
    """RoPE on neighbouring channels, whose outputs then have each pair half a head apart."""

    def __init__(self, rotary: Any) -> None:
        super().__init__()
        self.rotary = rotary

    def forward(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        rotated = self.rotary(*args, **kwargs)
        return tuple(x.unflatten(-1, (-1, 2)).mT.flatten(-2) for x in rotated)


def order_as_transformers(plan: Plan, configurator: Any, memory_before_load: int) -> None:
    """Most of transformers' models reorder the rotary key, and a bundle's basis is fitted to that.

    The queries get the same order, so no product changes.
    """
    is_fitted = not plan.methods.kv.is_exact or plan.methods.eviction
    if not (is_fitted and plan.probed and (anatomy := reference.anatomy(*plan.probed))):
        return
    attentions, _ = modules.read(configurator.model, configurator.model_config, plan.model_spec)
    for module, radix, use in attentions:
        rotary, rope = getattr(module, "rotary_emb", None), anatomy.ropes[use.layer]
        if rotary is None or rope is None or rotary.is_neox_style:
            continue
        firsts, seconds = rope.order.view(2, -1)
        if seconds[firsts == radix.v_head_dim].tolist() != [radix.v_head_dim + 1]:
            module.rotary_emb = _InHalves(rotary)


def widen_absorbed(result: None, model: Any, *args: Any, **kwargs: Any) -> None:
    """On a CPU the up-projection is loaded in the checkpoint's dtype, and products are float32."""
    for module in model.modules():
        if getattr(module, "w_kc", None) is not None and module.w_kc.element_size() == 2:
            module.w_kc, module.w_vc = module.w_kc.float(), module.w_vc.float()
