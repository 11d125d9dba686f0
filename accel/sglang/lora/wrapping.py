"""Lets SGLang wrap our layers, which have no `.weight`. The public functions are hooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.lora.dense.plan import DenseLoraKind
from sglang.srt.lora.layers import BaseLayerWithLoRA
from torch.overrides import TorchFunctionMode

from accel.sglang.lora.adapters import check_tensors
from accel.sglang.packed_method import Packed


def wrap(original: Callable[..., None], runner: Any) -> None:
    """Around `init_lora_manager`, which also loads the first adapters."""
    model, is_cpu = runner.model, runner.device == "cpu"
    head: Any = getattr(model, "lm_head", None)
    body = getattr(model, "model", None)
    if not hasattr(model, "get_hidden_dim") and (sizes := getattr(body, "get_hidden_dim", None)):
        # Text-only Qwen3.5 does not pass this on, and its projections are not of the usual sizes.
        model.get_hidden_dim = sizes
    if is_cpu:
        _leave_out_triton_layers(model)
    with _placeholders(model), _Unpinned() if is_cpu else nullcontext():
        original(runner)
    manager = runner.lora_manager
    if manager.lm_head_module and _is_packed(head):
        # SGLang may have made a head of its own beside a tied one.
        untied = manager.lm_head_module.base_layer
        untied.quant_method, untied._parameters = head.quant_method, head._parameters
    for module in model.modules():
        if isinstance(module, BaseLayerWithLoRA) and _is_packed(module.base_layer):
            # A weight that is restored for an update then keeps its name in the checkpoint.
            module._parameters = module.base_layer._parameters
    for adapter_id, reference in manager.lora_refs.items():
        check_tensors(manager, adapter_id, reference.lora_name)


def spare_plain_head(manager: Any) -> None:
    """Before the wrapping, which fails on a head that is torch's own embedding, as Gemma 3's is."""
    if isinstance(getattr(manager.base_model, "lm_head", None), torch.nn.Embedding):
        manager.target_modules.discard("lm_head")


def run_head(original: Callable[..., torch.Tensor], head: Any, hidden: torch.Tensor) -> Any:
    """SGLang's wrapper multiplies `hidden` `[tokens, hidden]` by the head's `.weight` itself."""
    if not _is_packed(base := head.base_layer):
        return original(head, hidden)

    def plain() -> Any:
        return base.quant_method.apply(base, hidden)

    if not head.lora_active:
        return plain()
    return head.lora_backend.forward_with_base(
        head,
        hidden,
        plain,
        head.lm_head_A_buffer,
        head.lm_head_B_buffer,
        head.output_offset,
        head.lora_offsets,
        kind=DenseLoraKind.LM_HEAD,
        pruned_batch_info=head._get_lm_head_batch_info(len(hidden)),
    )


def _is_packed(layer: Any) -> bool:
    return isinstance(getattr(layer, "quant_method", None), Packed)


def _leave_out_triton_layers(model: Any) -> None:
    """SGLang adapts experts and MLA's absorbed projection with Triton alone."""
    own = getattr(model, "should_apply_lora", None) or (lambda name: True)
    left = {
        name
        for name, module in model.named_modules()
        if isinstance(module, FusedMoE) or name.endswith(".kv_b_proj")
    }
    model.should_apply_lora = lambda name: name not in left and own(name)


@contextmanager
def _placeholders(model: Any) -> Iterator[None]:
    """The wrappers read their layer's device and dtype from its weight."""
    empty = torch.nn.Parameter(next(model.parameters()).new_empty(0), requires_grad=False)
    layers = [m for m in model.modules() if _is_packed(m) and not hasattr(m, "weight")]
    for layer in layers:
        layer.weight = empty
    yield
    for layer in layers:
        del layer.weight


class _Unpinned(TorchFunctionMode):
    """The wrappers pin small tensors, which fails without an accelerator."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.pin_memory:
            return args[0]
        return func(*args, **{k: v for k, v in (kwargs or {}).items() if k != "pin_memory"})
