"""Fused forms of common modules. `accel.hf.fusion` finds the modules that each one equals."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from accel.hf.attention import attend
from accel.hf.batch import ForwardBatch, current_batch
from accel.hf.modules import QuickCall
from accel.probe.trace import first_input
from kvcache.kernels import Decoder, Rotary, decode_layer, fill_layer
from quant import kernels
from quant.kernels import RMSNorm
from quant.weights import Weight

# A long prompt goes through the MLP in slices, whose inner activations are its largest tensors.
# A GPU needs longer slices, or packed weights would be decoded too often.
MLP_ROWS, GPU_MLP_ROWS = 1024, 8192
_Stock: Any = object


class Fused(_Stock):
    """Mixed into the stock class, whose forward runs again if a part is replaced, as by PEFT."""

    _parts: Sequence[tuple[dict[str, Any], str, Any]]

    def watch_parts(self) -> None:
        self._parts = [(m._modules, *child) for m in self.modules() for child in m._modules.items()]

    def is_intact(self) -> bool:
        for siblings, name, part in self._parts:  # noqa: SIM110 (a generator takes twice as long)
            if siblings[name] is not part:
                return False
        return True


class FusedNorm(QuickCall):
    norm: RMSNorm

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return kernels.rms_norm(x, self.norm)


class FusedMLP(Fused, QuickCall):
    """`projections` are the gate, up and down matrices."""

    projections: Sequence[Weight]
    activation_name: str

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = self.fused(x) if self.is_intact() else super().forward(x)
        return out

    def fused(self, x: torch.Tensor, d: Decoder | None = None) -> torch.Tensor:
        """`mlp(x)`, or a layer's `x + mlp(norm(x))`, for `x` `[..., tokens, hidden]`."""
        if x.shape[-2] > (most := MLP_ROWS if x.is_cpu else GPU_MLP_ROWS):
            return torch.cat([self.fused(part, d) for part in x.split(most, -2)], -2)
        gate, up, down = (d.gate, d.up, d.down) if d else self.projections
        norm = d.mlp_norm if d else None
        inner = kernels.gated_linear(x, gate, up, self.activation_name, norm)
        return kernels.linear(inner, down, x if norm else None)


class Projections(NamedTuple):
    """An attention module like Llama's, with Qwen3's norms of each head if it has them."""

    query: Weight
    key: Weight
    value: Weight
    output: Weight
    query_norm: RMSNorm | None
    key_norm: RMSNorm | None
    has_rope: bool

    def angles(self, cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return (cos, sin) if self.has_rope else (torch.ones_like(cos), torch.zeros_like(sin))

    def heads(
        self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, norm: RMSNorm | None = None
    ) -> tuple[list[torch.Tensor], Rotary]:
        """Queries, keys and values `[tokens, their heads, dim]`, of `x` `[tokens, hidden]`.

        Attention applies the `Rotary` to them, in the launch that stores them.
        """
        joined = kernels.linears(x, (self.query, self.key, self.value), norm)
        parts = [x.view(len(x), x.shape[1] // cos.shape[1], cos.shape[1]) for x in joined]
        return parts, Rotary(*self.angles(cos, sin), self.query_norm, self.key_norm)


class FusedAttention(Fused, QuickCall):
    projections: Projections

    @torch.compiler.disable
    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        if not self.is_intact():
            return super().forward(*arguments, **keywords)
        batch = current_batch()
        x = batch.tokens(first_input(arguments, keywords))
        return batch.cells(self.fused(batch, x, keywords["position_embeddings"])), None

    def fused(
        self, batch: ForwardBatch, x: torch.Tensor, angles: Any, d: Decoder | None = None
    ) -> torch.Tensor:
        """`attention(x)`, or a layer's `x + attention(norm(x))`, for `x` `[tokens, hidden]`."""
        own, norm = self.projections, d.attention_norm if d else None
        if d:
            own = Projections(d.query, d.key, d.value, d.output, *own[4:])
        cos, sin = batch.angles(*angles)
        (queries, keys, values), rope = own.heads(x, cos, sin, norm)
        out = attend(batch, batch.next_use(), queries, keys, values, rope=rope).flatten(1)
        return kernels.linear(out, own.output, x if norm else None)


class FusedLayer(Fused):
    """A layer like Llama's or Qwen's. A plain decode step of it is one native call.

    Attributes:
        adapted, reading: with adapters for documents, the layer after them and inside them.
    """

    decoder: Decoder
    adapted: Decoder
    reading: Decoder

    def forward(self, hidden_states: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        """`hidden_states` is `[rows, columns, hidden]`."""
        batch = current_batch()
        if not batch.shortcut or batch.calls < batch.shortcut.first:
            return self._run(batch, hidden_states, arguments, keywords)

        def run(x: torch.Tensor) -> torch.Tensor:
            return batch.tokens(self._run(batch, batch.cells(x), arguments, keywords))

        def fill(x: torch.Tensor) -> None:
            angles = batch.angles(*keywords["position_embeddings"])
            cos, sin = self._modules["self_attn"].projections.angles(*angles)
            pages, tables = batch.cache.store.operands(index)
            fill_layer(self.decoder, pages, tables, x, cos, sin)

        index, x = batch.calls, batch.tokens(hidden_states)
        out = batch.shortcut.layer(index, x, run, fill if self.is_intact() else run)
        batch.calls = index + 1
        return batch.cells(out)

    def _run(
        self, batch: ForwardBatch, hidden_states: torch.Tensor, arguments: Any, keywords: Any
    ) -> Any:
        if not self.is_intact():
            return super().forward(hidden_states, *arguments, **keywords)
        d, attention = self.decoder, self._modules["self_attn"]
        if batch.cache.is_adapted:
            d = self.reading if batch.cache.is_document else self.adapted
        store, angles = batch.cache.store, keywords["position_embeddings"]
        buffer = batch.cache.score_buffer
        is_plain = batch.mode == "decode" and batch.real is None and not batch.observer
        if is_plain and store.is_dense and (not buffer or hidden_states.device == store.device):
            layer = batch.next_use().layer
            cos, sin = attention.projections.angles(*batch.angles(*angles))
            inputs = buffer.inputs_for(layer, d) if buffer else None
            return decode_layer(d, *store.operands(layer), hidden_states, cos, sin, inputs)
        batch.hidden = (
            kernels.rms_norm(hidden_states, d.attention_norm) if batch.is_watched else None
        )
        x = attention.fused(batch, batch.tokens(hidden_states), angles, d)
        return batch.cells(self._modules["mlp"].fused(x, d))
