"""One round's blocks. A block is a request's latest token and its draft."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from drafters.verify import Tree, accept

NO_DRAFT = -1


class Accepted(NamedTuple):
    """Each request writes the first `counts` `[requests]` of its `tokens` `[requests, width]`.

    `bonus` `[requests]` is the last of those.
    """

    tokens: torch.Tensor
    counts: torch.Tensor
    bonus: torch.Tensor


class Blocks:
    """Blocks on a CPU, as a grid that is padded with zeros. The model runs on the real tokens.

    Args:
        lengths: the number of cached tokens of each request.

    Attributes:
        tokens, positions: `[requests, width]`.
        counts: `[requests]`, the blocks' lengths. `input_counts` has them as a list.
        cells: `[tokens]`, the indices of the real tokens in the flattened grid.
        trees: each request's ancestors, unless all are chains.
        paths: after `accept`, each request's accepted slots.
    """

    def __init__(
        self, latest: Sequence[int], drafts: Sequence[Tree], lengths: Sequence[int]
    ) -> None:
        self.latest, self.drafts, self.lengths = latest, drafts, lengths
        counts = np.array([1 + len(draft.tokens) for draft in drafts])
        self.width = int(counts.max())
        self.input_counts: list[int] = counts.tolist()
        slots = np.arange(self.width)
        real = slots < counts[:, None]
        tokens = np.zeros(real.shape, np.int64)
        tokens[real] = [
            t for first, draft in zip(latest, drafts, strict=True) for t in (first, *draft.tokens)
        ]
        self.trees, self.paths = None, list[list[int]]()
        depths = np.tile(slots, (len(drafts), 1))
        if not all(draft.is_chain for draft in drafts):
            self.trees = [draft.ancestors() for draft in drafts]
            depths[real] = [mask.bit_count() for tree in self.trees for mask in tree]
        arrays = (tokens, np.array(lengths)[:, None] + depths, counts, np.flatnonzero(real))
        self.tokens, self.positions, self.counts, self.cells = map(torch.from_numpy, arrays)

    def inputs(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The model's input tokens, their positions and their request indices: each `[n]`."""
        cells = self.cells
        return self.tokens.take(cells), self.positions.take(cells), cells // self.width

    def as_grid(self, logits: torch.Tensor) -> torch.Tensor:
        """Pad the logits `[n, vocabulary]` to `[requests * width, vocabulary]`."""
        if len(logits) == self.tokens.numel():
            return logits
        grid = logits.new_zeros(self.tokens.numel(), logits.shape[1])
        return grid.index_copy_(0, self.cells, logits)

    def sampled(self, grid: torch.Tensor) -> torch.Tensor:
        """The rows of `grid` `[requests * width, ...]` at which the target picks a token."""
        return grid[self.cells]

    def accept(self, chosen: torch.Tensor) -> Accepted:
        """`chosen` is the target's token at each `sampled` cell."""
        picks, runs, first = chosen.tolist(), [], 0
        for draft, count in zip(self.drafts, self.input_counts, strict=True):
            runs.append(list(accept(draft, picks[first : (first := first + count)].__getitem__)))
        self.paths = [draft.path(run) for draft, run in zip(self.drafts, runs, strict=True)]
        tokens = self.tokens.new_tensor([run + [0] * (self.width - len(run)) for run in runs])
        counts = tokens.new_tensor([len(run) for run in runs], dtype=torch.int32)
        return Accepted(tokens, counts, tokens.new_tensor([run[-1] for run in runs]))


class Grid:
    """Padded blocks that only the device knows. It has the methods of `Blocks`, and reads nothing.

    Args:
        latest, lengths: `[requests]`.
        drafts: `[requests, width - 1]`, padded with `NO_DRAFT`. None is a width of 1.
    """

    counts = trees = None

    def __init__(
        self, latest: torch.Tensor, drafts: torch.Tensor | None, lengths: torch.Tensor
    ) -> None:
        self.drafts, self.tokens = drafts, latest[:, None]
        if drafts is not None:
            self.tokens = torch.cat((self.tokens, drafts.clamp(min=0)), 1)
        self.width = self.tokens.shape[1]
        slots, self._owners = _layout(len(latest), self.width, latest.device)
        self.positions = lengths[:, None] + slots

    def inputs(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.tokens.flatten(), self.positions.flatten(), self._owners

    def as_grid(self, logits: torch.Tensor) -> torch.Tensor:
        return logits

    def sampled(self, grid: torch.Tensor) -> torch.Tensor:
        return grid

    def accept(self, chosen: torch.Tensor) -> Accepted:
        """The rule of `drafters.verify.accept`, for all requests at once."""
        tokens = chosen.long().view(-1, self.width)
        if self.drafts is None:
            return Accepted(tokens, torch.ones_like(chosen, dtype=torch.int32), tokens[:, 0])
        right = (self.drafts == tokens[:, :-1]).cumprod(1).sum(1, keepdim=True)
        return Accepted(tokens, (right[:, 0] + 1).int(), tokens.gather(1, right)[:, 0])


@functools.lru_cache(1024)
def _layout(requests: int, width: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The slots of a block `[width]`, and each cell's request `[requests * width]`."""
    cells = torch.arange(requests * width, device=device)
    return cells[:width], cells // width
