"""KVzap (arXiv 2601.07891): a small model of each layer's input predicts its KVzip+ scores."""

from collections.abc import Mapping, Sequence
from typing import Self

import torch
import torch.nn.functional as F

from kvcache.eviction.policy import Policy, Tokens


class KVzap(Policy):
    """A linear layer, `last`, which `first` and a GELU may precede.

    `first` is `[layers, 1, width, hidden]` and `last` is `[layers, heads, width or hidden]`. Each
    has a bias without its last axis.
    """

    has_threshold = True

    def note(self, tokens: Tokens, layers: slice = slice(None)) -> torch.Tensor:
        own, x = {name: weight[layers] for name, weight in self.weights.items()}, tokens.hidden
        if "first" in own:
            x = F.gelu(torch.baddbmm(own["first_bias"], x, own["first"][:, 0].mT))
        return torch.baddbmm(own["last_bias"][..., None], own["last"], x.mT)[..., None]

    @classmethod
    def from_published(cls, tensors: Mapping[str, torch.Tensor], layers: Sequence[int]) -> Self:
        """From these layers' tensors in NVIDIA's checkpoints."""

        def stacked(name: str) -> torch.Tensor:
            return torch.stack([tensors[f"layers.{i}.{name}"].float() for i in layers])

        if "layers.0.weight" in tensors:
            return cls({"last": stacked("weight"), "last_bias": stacked("bias")})
        first = {"first": stacked("0.weight")[:, None], "first_bias": stacked("0.bias")[:, None]}
        return cls(first | {"last": stacked("2.weight"), "last_bias": stacked("2.bias")})
