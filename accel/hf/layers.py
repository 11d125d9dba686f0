"""Fused forms of common modules. `accel.hf.fusion` finds the modules that each one equals."""

from collections.abc import Sequence
from typing import Any

import torch

from accel.hf.attention import attend
from accel.hf.batch import ForwardBatch, current_batch
from kvcache.kernels import Decoder, decode_layer
from quant import kernels
from quant.kernels import RMSNorm

# A long prompt goes through the MLP in slices, whose inner activations are its largest tensors.
MLP_ROWS = 1024
_Stock: Any = object


class Fused(_Stock):
    """Mixed into the stock class, whose forward runs again if a part is replaced, as by PEFT."""

    _parts: Sequence[tuple[dict[str, Any], str, Any]]

    def watch_parts(self) -> None:
        self._parts = [(m._modules, *child) for m in self.modules() for child in m._modules.items()]

    def is_intact(self) -> bool:
        return all([siblings[name] is part for siblings, name, part in self._parts])  # noqa: C419


class FusedNorm(_Stock):
    norm: RMSNorm

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return kernels.rms_norm(x, self.norm)


class FusedMLP(Fused):
    activation_name: str

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = self.fused(x) if self.is_intact() else super().forward(x)
        return out

    def fused(
        self, x: torch.Tensor, norm: RMSNorm | None = None, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        """`residual + mlp(norm(x))`, all `[..., tokens, hidden]`. The residual is `x`, or None."""
        if x.shape[-2] > MLP_ROWS:
            slices = x.split(MLP_ROWS, -2)
            parts = [self.fused(part, norm, None if residual is None else part) for part in slices]
            return torch.cat(parts, -2)
        gate, up, down = (self._modules[f"{name}_proj"].matrix for name in ("gate", "up", "down"))
        return kernels.linear(
            kernels.gated_linear(x, gate, up, self.activation_name, norm), down, residual
        )


class FusedLayer(Fused):
    """A layer like Llama's or Qwen's. A plain decode step of it is one native call."""

    decoder: Decoder
    has_rope: bool

    def forward(self, hidden_states: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        """`hidden_states` is `[rows, columns, hidden]`."""
        if not self.is_intact():
            return super().forward(hidden_states, *arguments, **keywords)
        batch = current_batch()
        use, store, d = batch.next_use(), batch.cache.store, self.decoder
        cos, sin = batch.angles(*keywords["position_embeddings"])
        if not self.has_rope:
            cos, sin = torch.ones_like(cos), torch.zeros_like(sin)
        if batch.mode == "decode" and batch.real is None and not batch.observer and store.is_dense:
            buffer = evicting.score_buffer if (evicting := batch.cache.evicting) else None
            inputs = buffer.inputs_for(use.layer, d) if buffer else None
            return decode_layer(d, *store.operands(use.layer), hidden_states, cos, sin, inputs)
        x = batch.tokens(hidden_states)
        batch.hidden = d.attention_norm.reference(hidden_states) if batch.is_watched else None
        x = kernels.linear(self._attend(batch, use, x, cos, sin), d.output, x)
        return batch.cells(self._modules["mlp"].fused(x, d.mlp_norm, x))

    def _attend(
        self, batch: ForwardBatch, use: Any, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
    ) -> torch.Tensor:
        d = self.decoder
        joined = kernels.linears(x, (d.query, d.key, d.value), d.attention_norm)
        queries, keys, values = (part.unflatten(1, (-1, cos.shape[1])) for part in joined)
        kernels.rope_(queries, cos, sin, d.query_norm)
        kernels.rope_(keys, cos, sin, d.key_norm)
        return attend(batch, use, queries, keys, values).flatten(1)
