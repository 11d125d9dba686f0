"""`Blocks` for decoding: one block per running row, on the fast kernels."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from typing import cast

import torch
import torch.nn.functional as F

from drafters.block_drafter.network import FastNetwork
from drafters.dflash.blocks import Blocks, T, TokenTable
from quant.kernels import linear


class LiveBlocks(Blocks):
    """All but the layers, which depend on how the rows' K and V are kept."""

    def __init__(self, source: FastNetwork, anchors: torch.Tensor) -> None:
        self._source, self.shape, self.anchors = source, source.network_shape, anchors
        self.fixed_columns = len(source.chooser.ids)
        self._heads: dict[TokenTable | None, torch.Tensor] = {}

    @functools.cached_property
    def ids(self) -> torch.Tensor:
        ids = self._source.chooser.ids.expand(len(self.anchors), -1)
        if self._extra_ids is not None:
            ids = torch.cat((ids, self._extra_ids.clamp(min=0)), 1)
        return ids[:, None].expand(-1, self.shape.drafts, -1)

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._source.chooser.embed(tokens)

    def blend(self, weights: torch.Tensor) -> torch.Tensor:
        return linear(weights.to(self._source.dtype), self._source.embedding_transposed)

    def norm(self, x: torch.Tensor) -> torch.Tensor:
        norm = self._source.final_norm
        return F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)

    def logits(self, states: torch.Tensor, head: TokenTable | None = None) -> torch.Tensor:
        weight = self._source.chooser.head if head is None else self._source.draft_rows(head)
        # SGLang pads the output head beyond the vocabulary.
        logits = linear(states, weight)[..., : self.fixed_columns]
        if self._extra_ids is None:
            return logits
        if head not in self._heads:
            self._heads[head] = self._extra_rows(self._extra_ids, head).to(states.dtype).mT
        extra = (states @ self._heads[head]).masked_fill_(self._is_padding, -torch.inf)
        return torch.cat((logits, extra), 2)

    def head_rows(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._source.tables.head.rows(tokens)

    def once(self, make: Callable[[], T]) -> T:
        if (key := make.__qualname__) not in self._source.constants:
            self._source.constants[key] = make()
        return cast(T, self._source.constants[key])

    def final_states(self) -> torch.Tensor:
        """`[n, drafts, hidden]`, for the usual input."""
        return self.states(self.masked())[:, -self.shape.drafts :]

    @functools.cached_property
    @abstractmethod
    def _extra_ids(self) -> torch.Tensor | None:
        """`[n, any]`, each row's tokens outside the draft vocabulary, padded with -1."""

    @functools.cached_property
    def _is_padding(self) -> torch.Tensor:
        assert self._extra_ids is not None
        return self._extra_ids[:, None] < 0

    def _extra_rows(self, ids: torch.Tensor, head: TokenTable | None) -> torch.Tensor:
        return (head or self.head_rows)(ids.clamp(min=0))
