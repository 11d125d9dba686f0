"""Keeps the tokens whose keys have the smallest norm (Devoto et al., arXiv 2406.11430)."""

import torch

from kvcache.eviction.policy import Policy, Tokens


class KeyNorm(Policy):
    def features(self, tokens: Tokens, layers: slice = slice(None)) -> torch.Tensor:
        return -tokens.keys.norm(dim=-1, keepdim=True).transpose(1, 2)
