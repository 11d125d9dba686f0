"""Which pages each sequence owns."""

from collections import Counter
from collections.abc import Sequence

import torch

from kvcache.quantization.codecs import MAX_DECODE_TOKENS, PAGE_TOKENS, pages_for
from quant.transfers import upload

# A pool grows by 1/32 beyond its need. Doubling would give away half of what packing saves, and
# even this copies a page only once for every few hundred times that attention reads it.
GROWTH_DIVISOR = 32


class PageTable:
    """The page table shared by all layers that have the same sliding window, or none.

    Pages are handed out in blocks of one for each head. Sequences may share a block, as beams do,
    until one of them writes to it. With a sliding window a sequence stops gaining blocks and
    reuses its oldest ones.

    Attributes:
        oldest: each sequence's first token that is still there.
    """

    def __init__(self, heads: int, window: int | None, device: torch.device) -> None:
        self.heads, self.window, self.device = heads, window, device
        self.max_columns = pages_for(window + MAX_DECODE_TOKENS) if window else None
        self.tensor = torch.empty(0, heads, 1, dtype=torch.int32, device=device)
        self._rows: list[list[int]] = []
        self.oldest: list[int] = []
        self._owners: Counter[int] = Counter()
        self._free: list[int] = []
        self._blocks = 0

    @property
    def pages(self) -> int:
        """How many pages each layer's pool must have."""
        return self._blocks * self.heads

    def reserve(
        self, starts: Sequence[int], ends: Sequence[int]
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Gives each sequence unshared pages for positions `start` to `end`.

        Returns:
            Page ids `[n]` to copy from and to, if shared pages need a copy-on-write.
        """
        if not self._rows:
            self._rows, self.oldest = [[] for _ in starts], [0] * len(starts)
            self._rebuild()
        self.check_truncate(starts)
        wanted = [
            (row, column)
            for row, start, end in zip(self._rows, starts, ends, strict=True)
            for column in self._columns(start, end)
            if column >= len(row) or self._owners[row[column]] > 1
        ]
        if self.max_columns:
            held = self.max_columns * PAGE_TOKENS
            self.oldest = [max(old, n - held) for old, n in zip(self.oldest, ends, strict=True)]
        if not wanted:
            return None

        if (lacking := len(wanted) - len(self._free)) > 0:
            blocks = self._blocks + lacking
            self.grow(blocks + blocks // GROWTH_DIVISOR)
        copies = []
        for row, column in wanted:
            if column == len(row):
                row.append(self._take())
            elif self._owners[shared := row[column]] > 1:
                self._owners[shared] -= 1
                row[column] = self._take()
                copies.append((shared, row[column]))
        self._rebuild()
        if not copies:
            return None
        sources, targets = self._page_ids(upload(copies, self.device).T).flatten(1)
        return sources, targets

    def grow(self, blocks: int) -> None:
        self._free[:0] = range(blocks - 1, self._blocks - 1, -1)
        self._blocks = max(blocks, self._blocks)

    def can_truncate(self, sequence: int, length: int) -> bool:
        """Whether the whole sliding window is still stored after a rollback to `length`."""
        if not self.window or not length:
            return True
        return max(0, length + 1 - self.window) >= self.oldest[sequence]

    def check_truncate(self, lengths: Sequence[int]) -> None:
        for sequence, length in enumerate(lengths):
            if not self.can_truncate(sequence, length):
                raise ValueError(
                    f"cannot go back to {length} tokens: a sliding-window layer has already "
                    f"dropped the tokens before {self.oldest[sequence]}"
                )

    def truncate(self, lengths: Sequence[int]) -> None:
        self.oldest = [min(old, n) for old, n in zip(self.oldest, lengths, strict=True)]
        kept = [(row, pages_for(n)) for row, n in zip(self._rows, lengths, strict=True)]
        # Most rollbacks stay within a page, and must not cost a walk over all the others.
        if any(pages < len(row) for row, pages in kept):
            self._rows = [row[:pages] for row, pages in kept]
            self._recount()

    def select(self, sequences: Sequence[int]) -> None:
        self._rows = [list(self._rows[sequence]) for sequence in sequences]
        self.oldest = [self.oldest[sequence] for sequence in sequences]
        self._recount()

    def _columns(self, start: int, end: int) -> Sequence[int]:
        columns = range(start // PAGE_TOKENS, pages_for(end)) if start < end else range(0)
        if self.max_columns:
            return sorted({column % self.max_columns for column in columns})
        return columns

    def _take(self) -> int:
        block = self._free.pop()
        self._owners[block] = 1
        return block

    def _recount(self) -> None:
        self._owners = Counter(block for row in self._rows for block in row)
        self._free = [block for block in reversed(range(self._blocks)) if block not in self._owners]
        self._rebuild()

    def _page_ids(self, blocks: torch.Tensor) -> torch.Tensor:
        """Blocks `[a, b]` to their pages `[a, heads, b]`."""
        return blocks[:, None] * self.heads + torch.arange(self.heads, device=self.device)[:, None]

    def _rebuild(self) -> None:
        columns = max(1, *map(len, self._rows))
        # Unused columns get negative ids, which the kernels refuse to read.
        padded = [row + [-1] * (columns - len(row)) for row in self._rows]
        self.tensor = self._page_ids(upload(padded, self.device)).int()
