"""Gives each kind of SGLang's recurrent layers its mixer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.attention.hybrid_linear_attn_backend import Mamba2AttnBackend
from sglang.srt.model_executor.forward_context import get_attn_backend

from accel.sglang.recurrent import mixers


class MixerBackend(Mamba2AttnBackend):
    """A subclass holds the states. Mamba models insist on this base class; others take any."""

    def mix(self, layer_id: int, mixer: mixers.Mixer, inputs: torch.Tensor) -> torch.Tensor:
        """Run `mixer` on each sequence of `inputs` `[tokens, channels]`."""
        raise NotImplementedError

    def forward_extend(
        self, layer: Any, mixed_qkv: Any, a: torch.Tensor, b: torch.Tensor, **kwargs: Any
    ) -> torch.Tensor:
        """Gated DeltaNet. `mixed_qkv` is `[tokens, channels]`, `a` and `b` `[tokens, heads]`."""
        inputs = torch.cat((mixed_qkv, a, b), 1)
        return self.mix(layer.layer_id, partial(mixers.gated_delta, layer), inputs)[None]

    forward_decode = forward_extend

    def forward(
        self,
        mixer: Any,
        hidden_states: torch.Tensor,
        output: torch.Tensor | None,
        layer_id: int,
        mup_vector: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> torch.Tensor:
        """A whole Mamba-2 block. `hidden_states` and `output` are `[tokens, hidden]`."""
        projected = mixer.in_proj(hidden_states)[0]
        if mup_vector is not None:
            projected = projected * mup_vector
        gate, inputs = projected.tensor_split([mixer.intermediate_size // mixer.tp_size], 1)
        mixed = self.mix(layer_id, partial(mixers.mamba, mixer), inputs)
        out: torch.Tensor = mixer.out_proj(mixer.norm(mixed, gate))[0]
        return out if output is None else output.copy_(out)


def convolve(
    original: Callable[..., Any], module: Any, hidden_states: torch.Tensor, forward_batch: Any
) -> Any:
    """Around LFM2's convolution block, which calls its kernels itself and not through a backend."""
    backend = get_attn_backend().linear_attn_backend
    if not isinstance(backend, MixerBackend):
        return original(module, hidden_states, forward_batch)
    before, after, inputs = module.in_proj(hidden_states)[0].chunk(3, 1)
    mixed = backend.mix(
        module.layer_idx, partial(mixers.short_convolution, module), before * inputs
    )
    return module.out_proj(after * mixed)[0]
