"""The heads in plain PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from drafters.dflash.network import MLPHead
from drafters.self_drafting.base import Sizes

EPS = 1e-6


class Heads(nn.Module):
    """Each head is `h + silu(linear(h))`, and they share the model's output head.

    When they draft, the next token is known already. So `h` goes through a `trunk` of MLPs that see
    it, and a Markov head corrects each slot by its parent. The paper's heads have neither.
    """

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        hidden = sizes.hidden
        self.fc = nn.Linear(len(sizes.layer_ids) * hidden, hidden, bias=False)
        self.trunk: Any = nn.ModuleList(
            MLPHead(hidden, sizes.inner, EPS) for _ in range(sizes.layers)
        )
        self.heads = nn.Linear(hidden, sizes.drafts * hidden)
        self.norm = nn.RMSNorm(hidden, EPS)
        self.markov_head = MLPHead(hidden, sizes.rank, EPS) if sizes.rank else None

    def forward(self, features: torch.Tensor, previous: torch.Tensor) -> torch.Tensor:
        """The states `[n, drafts, hidden]` that the output head reads.

        Args:
            features: `[n, aux_layers * hidden]`, of the token before the anchor.
            previous: `[n, drafts, hidden]`, the embedding of each slot's parent.
        """
        h = self.fc(features).float()
        for mlp in self.trunk:
            h = mlp(h, previous[:, 0])
        states = self.norm(h[:, None] + F.silu(self.heads(h)).view(previous.shape))
        out: torch.Tensor = self.markov_head(states, previous) if self.markov_head else states
        return out
