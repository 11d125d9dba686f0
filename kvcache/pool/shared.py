"""Every layer's pages and residual windows, and the tables of the batch that is running."""

from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import nullcontext

import torch

from kvcache import kernels
from kvcache.layer import Batch, Layer, LayerSpec
from kvcache.pool.capacity import Capacity, groups_of
from kvcache.pool.group import LayerGroup, Region
from kvcache.pool.sinks import SinkBank
from kvcache.quantization.codecs import PAGE_TOKENS
from quant.transfers import upload


class SharedPool:
    """The server allocates the pages and the request rows.

    All buffers keep their addresses and nothing is read back to the host, so a CUDA graph that
    has captured one batch can replay any other of that size.

    Args:
        has_gaps: whether the full-attention layers evict.
        discardable: pages, residual windows and copies of sinks are allocated in this context, and
            nothing else. A server may discard their contents while no request or prefix holds any.
        windowed: the layers that take the capacity's window pages, which the server frees as they
            leave the window. Set `window_slots` before the first batch.

    Attributes:
        window_slots: `[slots]`, each token slot's place in the window pages.
    """

    window_slots: torch.Tensor

    def __init__(
        self,
        specs: Sequence[LayerSpec],
        capacity: Capacity,
        columns: int,
        device: torch.device,
        has_gaps: bool = False,
        discardable: Region = nullcontext,
        windowed: Collection[int] = (),
    ) -> None:
        rows, self._windowed = capacity.requests + 1, windowed
        self.layers = [Layer(spec, device) for spec in specs]
        self._members = groups_of(specs, windowed)
        self._groups = []
        for members in self._members:
            pages = capacity.window_pages if members[0] in windowed else capacity.pages
            layers = [self.layers[index] for index in members]
            self._groups.append(LayerGroup(layers, pages + 1, rows, columns, discardable))
        self.sinks: SinkBank | None = None
        if slots := capacity.sink_slots:
            self.sinks = SinkBank(self._groups, slots, discardable)

        def zeros(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        self._rows, self._offsets = zeros(rows), zeros(rows + 1)
        self._gaps = zeros(rows, 2) if has_gaps else None
        self._columns = torch.arange(columns, device=device)

    @property
    def nbytes(self) -> int:
        held = sum(group.nbytes for group in self._groups) + self._rows.nbytes
        return held + self._offsets.nbytes + (self.sinks.nbytes if self.sinks else 0)

    def admit(self, row: int, cached: int, sink_key: Hashable) -> None:
        """Gives a row to a request whose first `cached` tokens are already in the pages."""
        for group in self._groups:
            group.residual_starts[row].fill_(cached)
        if self._gaps is not None:
            self._gaps[row].zero_()
        if cached and self.sinks:
            self.sinks.load(sink_key, row)

    def write_prefix(
        self,
        pages: torch.Tensor,
        rows_of: Callable[[int], Sequence[torch.Tensor]],
        sink_key: Hashable,
    ) -> None:
        """Fills the server's `pages` `[n]` with a prefix that no request holds yet.

        Its sinks pass through the padding row, so no batch may be running.

        Args:
            rows_of: gives a layer's keys and values, each `[n * 64, heads, its dim]`.
        """
        count = len(pages) * PAGE_TOKENS
        offsets = upload([0, count], pages.device, torch.int32)
        for index, layer in enumerate(self.layers):
            heads = torch.arange(layer.spec.heads, device=pages.device)[:, None]
            table = (pages * len(heads) + heads)[None].int()
            zeros = offsets.new_zeros(1, len(heads))
            batch = Batch(table, zeros, offsets, zeros, offsets[:1], count, counts=[count])
            kernels.write(layer, batch, *rows_of(index))
        if self.sinks:
            self.sinks.save(sink_key, 0)

    def leave_gaps(self, rows: Sequence[int], gaps: Sequence[range]) -> None:
        """Makes the full-attention layers skip each row's positions in its gap, in whole pages."""
        if self._gaps is None:
            raise ValueError("the pool was made without gaps")
        numbers = [(row, gap.start, len(gap)) for row, gap in zip(rows, gaps, strict=True)]
        sent = upload(numbers, self._gaps.device, torch.int32)
        self._gaps[sent[:, 0]] = sent[:, 1:] // PAGE_TOKENS
        for group in self._groups:
            if group.spec.window is None:
                group.residual_starts[sent[:, 0]] = sent[:, 1:2]

    def batches(
        self,
        slots: torch.Tensor,
        rows: torch.Tensor,
        lengths: torch.Tensor,
        counts: torch.Tensor,
        max_tokens: int,
    ) -> list[Batch]:
        """Each layer's batch; layers of one shape share theirs. It invalidates the previous ones.

        Args:
            slots: int32 `[all rows, positions]`, each token's `page * 64 + slot`.
            rows: `[sequences]`.
            lengths: `[sequences]`, the tokens seen before the new ones.
            counts: `[sequences]`, the new tokens, none above `max_tokens`.
        """
        offsets, held_rows = self._offsets[: len(rows) + 1], self._rows[: len(rows)].copy_(rows)
        torch.cumsum(counts, 0, dtype=torch.int32, out=offsets[1:])
        firsts = slots[:, ::PAGE_TOKENS].index_select(0, rows)
        found: dict[int, Batch] = {}
        for members, group in zip(self._members, self._groups, strict=True):
            own = self.window_slots[firsts].int() if members[0] in self._windowed else firsts
            pages, stored = own // PAGE_TOKENS, lengths
            if self._gaps is not None and group.spec.window is None:
                start, size = self._gaps.index_select(0, rows).split(1, 1)
                columns = self._columns + size * (self._columns >= start)
                pages = pages.gather(1, columns.clamp_(max=len(self._columns) - 1))
                stored = lengths - PAGE_TOKENS * size[:, 0]
            batch = group.batch(pages, stored, offsets, held_rows, max_tokens)
            found |= dict.fromkeys(members, batch)
        return [found[index] for index in range(len(self.layers))]

    def batch(
        self,
        slots: torch.Tensor,
        rows: torch.Tensor,
        lengths: torch.Tensor,
        counts: torch.Tensor,
        max_tokens: int,
    ) -> Batch:
        """As `batches`, but only that of the first full-attention layer, or else of the first."""
        full = (n for n, layer in enumerate(self.layers) if layer.spec.window is None)
        return self.batches(slots, rows, lengths, counts, max_tokens)[next(full, 0)]
