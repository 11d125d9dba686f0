"""One round's draft blocks, as a padded grid with a row per request and as flat tokens."""

from collections.abc import Sequence

import numpy as np
import torch


class Blocks:
    """A block is a request's latest token and its draft. The grid is padded with zeros.

    Args:
        lengths: the number of cached tokens of each request.
        width: if given, the model runs on the whole grid at this width, padding included.

    Attributes:
        tokens, positions: `[requests, width]`.
        counts: `[requests]`, the blocks' lengths.
        input_counts: the number of tokens of each request that the model runs on.
        cells: `[tokens]`, the indices of the real tokens in the flattened grid.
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
        self.input_counts: list[int] = [width] * len(drafts) if width else counts.tolist()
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
        """The model's input tokens, their positions and their request indices: each `[n]`."""
        cells = self.cells
        if self.is_padded:
            cells = torch.arange(self.tokens.numel(), device=cells.device)
        return self.tokens.take(cells), self.positions.take(cells), cells // self.width

    def as_grid(self, logits: torch.Tensor) -> torch.Tensor:
        """Pad the logits `[n, vocabulary]` to `[requests * width, vocabulary]`."""
        if len(logits) == self.tokens.numel():
            return logits
        grid = logits.new_zeros(self.tokens.numel(), logits.shape[1])
        return grid.index_copy_(0, self.cells, logits)
