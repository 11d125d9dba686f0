"""The target's layers with a LoRA (Hu et al., arXiv 2106.09685), in PyTorch's operators.

A layer has four products. Matrices that share an input count as one, and share their LoRA's first
factor.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from drafters.dflash.network import attend
from drafters.dflash.shape import Angles
from drafters.self_drafting.target import Layers
from drafters.train.blocks import AnchorSet
from drafters.train.loop import multiplies_bfloat16
from quant.kernels import GATES, RMSNorm, linears, rms_norm
from quant.kernels.decoder import Decoder
from quant.kernels.rope import rotate
from quant.transfers import upload
from quant.weights import Weight

# Each product's matrices, by their names in a `Decoder` and in a transformers layer.
PRODUCTS = (
    {"query": "self_attn.q_proj", "key": "self_attn.k_proj", "value": "self_attn.v_proj"},
    {"output": "self_attn.o_proj"},
    {"gate": "mlp.gate_proj", "up": "mlp.up_proj"},
    {"down": "mlp.down_proj"},
)
# Takes queries, keys and values `[tokens, their heads, dim]`, and gives `[tokens, heads * dim]`.
Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def products_of(decoder: Decoder) -> list[list[Weight]]:
    return [[getattr(decoder, name) for name in names] for names in PRODUCTS]


def widths_of(decoder: Decoder) -> tuple[tuple[int, int], ...]:
    """Each product's inputs and outputs."""
    return tuple((own[0].inputs, sum(x.outputs for x in own)) for own in products_of(decoder))


class Texts(NamedTuple):
    """Each piece's text up to its last anchor, laid end to end.

    Attributes:
        tokens, positions: `[tokens]`.
        anchors: `[anchors]`, their indices in those.
    """

    tokens: torch.Tensor
    positions: torch.Tensor
    anchors: torch.Tensor
    sizes: list[int]

    @classmethod
    def of(cls, pieces: Sequence[AnchorSet], device: torch.device) -> "Texts":
        sizes = [int(piece.anchors.max()) + 1 for piece in pieces]
        starts = itertools.accumulate(sizes, initial=0)
        parts = (
            (piece.example.tokens[:size], torch.arange(size), piece.anchors + start)
            for piece, size, start in zip(pieces, sizes, starts, strict=False)
        )
        tokens, positions, anchors = (
            upload(torch.cat(x), device) for x in zip(*parts, strict=True)
        )
        return cls(tokens, positions, anchors, sizes)


class Lora(nn.Module):
    """One layer's. The rank is each factor's last axis, which the optimizer rotates."""

    def __init__(self, widths: Sequence[tuple[int, int]], rank: int) -> None:
        super().__init__()
        self.first = nn.ParameterList(torch.randn(n, rank) * n**-0.5 for n, _ in widths)
        self.second = nn.ParameterList(torch.zeros(n, rank) for _, n in widths)

    def factors(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each product's `[inputs, rank]` and `[rank, outputs]`."""
        return [(a, b.T) for a, b in zip(self.first, self.second, strict=True)]

    def by_matrix(self, decoder: Decoder) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        """Each matrix's name in the layer, its `[rank, inputs]` and its `[outputs, rank]`."""
        groups = zip(PRODUCTS, products_of(decoder), self.first, self.second, strict=True)
        for names, weights, first, second in groups:
            parts = second.split([weight.outputs for weight in weights])
            yield from ((n, first.T, part) for n, part in zip(names.values(), parts, strict=True))


class LoraLayers:
    """With `has_gradients`, it multiplies by dense copies of any weights that are not dense."""

    def __init__(self, layers: Layers, has_gradients: bool) -> None:
        self.layers, self._products = layers, [products_of(d) for d in layers.decoders]
        self._dense: dict[Weight, torch.Tensor] = {}
        for weight in (x for own in self._products for group in own for x in group):
            if has_gradients:
                dense = weight.dense()
                dtype = torch.bfloat16 if multiplies_bfloat16(dense.device) else torch.float32
                self._dense[weight] = dense.to(dtype) if dense.is_cpu else dense

    def run(
        self,
        index: int,
        x: torch.Tensor,
        angles: Angles,
        attention: Attention,
        factors: Sequence[tuple[torch.Tensor, torch.Tensor] | None] = (),
        gate: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The layer's output for `x` `[tokens, hidden]`.

        Args:
            factors: a `Lora`'s, if one applies. A product may have none.
            gate: `[tokens, 1]`, zero for the tokens that it leaves alone.
        """
        d = self.layers.decoders[index]

        def product(number: int, x: torch.Tensor) -> torch.Tensor:
            parts = self._multiply(x, self._products[index][number])
            out = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
            if not factors or not (own := factors[number]):
                return out
            first, second = own
            thin = x @ first
            return torch.addmm(out.to(thin), thin if gate is None else thin * gate.to(thin), second)

        joined = product(0, self._norm(x, d.attention_norm)).unflatten(1, (-1, self.layers.dim))
        heads = [weight.outputs // self.layers.dim for weight in self._products[index][0]]
        queries, keys, values = joined.split(heads, 1)
        queries = rotate(self._norm(queries, d.query_norm), *angles)
        keys = rotate(self._norm(keys, d.key_norm), *angles)
        x = x + product(1, attention(queries, keys, values))
        gated, up = product(2, self._norm(x, d.mlp_norm)).chunk(2, 1)
        return x + product(3, GATES[d.activation](gated) * up)

    def attend(self, index: int, *parts: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """As `drafters.dflash.network.attend`, at this layer's scale."""
        queries, keys, values = (part.to(parts[0]) for part in parts)
        factor = self.layers.decoders[index].scale * self.layers.dim**0.5
        return attend(queries * factor, keys, values, mask=mask)

    def causal(self, index: int, sizes: Sequence[int]) -> Attention:
        """For whole texts of these `sizes`, laid end to end."""

        def attention(*parts: torch.Tensor) -> torch.Tensor:
            mask = parts[0].new_ones(max(sizes), max(sizes), dtype=torch.bool).tril()
            texts = zip(sizes, *(part.split(list(sizes)) for part in parts), strict=True)
            return torch.cat([self.attend(index, *own, mask=mask[:n, :n]) for n, *own in texts])

        return attention

    def _multiply(self, x: torch.Tensor, weights: Sequence[Weight]) -> list[torch.Tensor]:
        if not self._dense:
            return linears(x, weights)
        x = x.to(self._dense[weights[0]])
        biases = [None if weight.bias is None else weight.bias.to(x) for weight in weights]
        return [F.linear(x, self._dense[w], bias) for w, bias in zip(weights, biases, strict=True)]

    def _norm(self, x: torch.Tensor, norm: RMSNorm | None) -> torch.Tensor:
        return x if norm is None else norm.reference(x) if self._dense else rms_norm(x, norm)
