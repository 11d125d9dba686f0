"""The backbone's interface for drafting methods, the same in training and in decoding."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.nn.functional as F

from drafters.dflash.shape import Shape

# Looks up rows `[..., width]` for token ids `[...]`.
TokenTable = Callable[[torch.Tensor], torch.Tensor]
T = TypeVar("T")


class DraftColumns(ABC):
    """What may be drafted after each of `n` anchors.

    Logits have a column for each token of the draft vocabulary, and then for other tokens that
    may be drafted here.

    Attributes:
        anchors: `[n]`, token ids.
        fixed_columns: the size of the draft vocabulary.
    """

    anchors: torch.Tensor
    fixed_columns: int

    @property
    @abstractmethod
    def ids(self) -> torch.Tensor:
        """`[n, drafts, columns]`, the token of each column."""

    @abstractmethod
    def logits(self, states: torch.Tensor, head: TokenTable | None = None) -> torch.Tensor:
        """`[n, slots, columns]` for `states` `[n, slots, width]`, by the output head or another."""


class Blocks(DraftColumns):
    """One block for each anchor, with the context that it attends to."""

    shape: Shape

    @abstractmethod
    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        """`[..., hidden]` for `tokens` `[...]`."""

    @abstractmethod
    def blend(self, weights: torch.Tensor) -> torch.Tensor:
        """Sums the draft vocabulary's embeddings by `weights` `[n, drafts, fixed columns]`."""

    @abstractmethod
    def layer(self, index: int, x: torch.Tensor) -> torch.Tensor:
        """Takes and returns the residual stream, `[n, block, hidden]`."""

    @abstractmethod
    def norm(self, x: torch.Tensor) -> torch.Tensor:
        """The final norm of `x` `[..., hidden]`."""

    @abstractmethod
    def head_rows(self, tokens: torch.Tensor) -> torch.Tensor:
        """`[..., hidden]` of the output head, for `tokens` `[...]`."""

    def once(self, make: Callable[[], T]) -> T:
        """For values that depend only on the weights. Decoding caches them by `make`'s name."""
        return make()

    def masked(self) -> torch.Tensor:
        """The usual input `[n, block, hidden]`: the anchor, and then masks."""
        masks = (0, self.shape.block - 1)
        return self.embed(F.pad(self.anchors[:, None], masks, value=self.shape.mask_token))

    def after_anchor(self, tokens: torch.Tensor) -> torch.Tensor:
        """`[n, 1 + k]`: each anchor, and then its `tokens` `[n, k]`."""
        return torch.cat((self.anchors[:, None], tokens), 1)

    def states(self, x: torch.Tensor) -> torch.Tensor:
        """Runs all the layers. `x` and the result are `[n, block, hidden]`."""
        for index in range(len(self.shape.layer_masks)):
            x = self.layer(index, x)
        return self.norm(x)
