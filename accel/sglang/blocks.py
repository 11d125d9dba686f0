"""One round's blocks, both as a grid with a row for each request and laid end to end."""

from collections.abc import Sequence

import numpy as np
import torch


class Blocks:
    """A block is a request's latest token and its draft. The grid is padded with zeros.

    Args:
        lengths: each request's stored tokens.
        width: if given, the model is shown the whole grid at this width, padding too.

    Attributes:
        tokens, positions: `[requests, width]`.
        counts: `[requests]`, the blocks' lengths.
        shown: how many tokens of each request the model gets.
        cells: `[tokens]`, where the real tokens are in the flattened grid.
    """

    def __init__(
        self,
        latest: Sequence[int],
        drafts: Sequence[Sequence[int]],
        lengths: Sequence[int],
        width: int | None,
        device: str,
    ) -> None:
        self.drafts, self.lengths, self.is_padded = drafts, lengths, width is not None
        self.latest = latest
        counts = np.array([1 + len(draft) for draft in drafts])
        self.width = width or int(counts.max())
        self.shown: list[int] = [width] * len(drafts) if width else counts.tolist()
        slots = np.arange(self.width)
        real = slots < counts[:, None]
        tokens = np.zeros(real.shape, np.int64)
        tokens[real] = [
            t for first, draft in zip(latest, drafts, strict=True) for t in (first, *draft)
        ]
        arrays = (tokens, np.array(lengths)[:, None] + slots, counts, np.flatnonzero(real))
        self.tokens, self.positions, self.counts, self.cells = (
            torch.from_numpy(array).to(device) for array in arrays
        )

    def inputs(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The tokens that the model is shown, their positions and their requests: each `[n]`."""
        cells = self.cells
        if self.is_padded:
            cells = torch.arange(self.tokens.numel(), device=cells.device)
        return self.tokens.take(cells), self.positions.take(cells), cells // self.width

    def as_grid(self, logits: torch.Tensor) -> torch.Tensor:
        """The model's `[n, vocabulary]` as `[requests * width, vocabulary]`."""
        if len(logits) == self.tokens.numel():
            return logits
        grid = logits.new_zeros(self.tokens.numel(), logits.shape[1])
        return grid.index_copy_(0, self.cells, logits)
