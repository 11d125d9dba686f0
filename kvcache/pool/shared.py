"""Every layer's pages and residual windows, and the tables of the batch that is running."""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext

import torch

from kvcache.layer import Batch, Layer, LayerSpec
from kvcache.pool.capacity import Capacity
from kvcache.pool.sinks import Region, SinkBank
from kvcache.quantization.codecs import PAGE_TOKENS
from kvcache.quantization.layout import Pages
from quant.transfers import upload


class SharedPool:
    """A server page maps to one of our pages per head. Each request row has a residual window.

    All buffers keep their addresses and nothing is read back to the host, so a CUDA graph that
    has captured one batch can replay any other of that size.

    Args:
        discardable: pages, residual windows and copies of sinks are allocated in this context, and
            nothing else. A server may discard their contents while no request or prefix holds any.
    """

    def __init__(
        self,
        specs: Sequence[LayerSpec],
        capacity: Capacity,
        columns: int,
        device: torch.device,
        has_gaps: bool = False,
        discardable: Region = nullcontext,
    ) -> None:
        heads, rows = specs[0].heads, capacity.requests + 1
        self.layers = [Layer(spec, device) for spec in specs]
        with discardable():
            for layer in self.layers:
                layer.grow((capacity.pages + 1) * heads, 0)
            self._residuals = self._join_residuals(specs[0], rows, device)
        self.sinks: SinkBank | None = None
        if slots := capacity.sink_slots:
            self.sinks = SinkBank(self._residuals, specs, rows, slots, discardable)

        def zeros(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        self._residual_starts = zeros(rows, heads)
        per_head = (zeros(rows, heads, columns), zeros(rows, heads), zeros(rows, heads))
        self._tables = (*per_head, zeros(rows))
        self._offsets = zeros(rows + 1)
        self._gaps = zeros(rows, 2) if has_gaps else None
        self._columns = torch.arange(columns, device=device)
        self._heads = torch.arange(heads, dtype=torch.int32, device=device)[:, None]

    @property
    def nbytes(self) -> int:
        pools = [part.data for layer in self.layers for part in (layer.keys, layer.values)]
        residuals = [part.data for part in self._residuals]
        held = (*pools, *residuals, *self._tables, self._offsets, self._residual_starts)
        return sum(tensor.nbytes for tensor in held) + (self.sinks.nbytes if self.sinks else 0)

    def admit(self, row: int, cached: int, sink_key: Hashable) -> None:
        """Gives a row to a request whose first `cached` tokens are already in the pages."""
        self._residual_starts[row].fill_(cached)
        if cached and self.sinks:
            self.sinks.load(sink_key, row)

    def leave_gap(self, row: int, gap: range) -> None:
        """Makes later batches skip the row's positions in `gap`, which must be whole pages."""
        if self._gaps is None:
            raise ValueError("the pool was made without gaps")
        pages = [gap.start // PAGE_TOKENS, len(gap) // PAGE_TOKENS]
        self._gaps[row] = upload(pages, self._gaps.device, torch.int32)
        self._residual_starts[row].fill_(gap.start)

    def batch(
        self,
        slots: torch.Tensor,
        rows: torch.Tensor,
        lengths: torch.Tensor,
        counts: torch.Tensor,
        max_tokens: int,
    ) -> Batch:
        """Fills in the tables in place, which invalidates the previous batch.

        Args:
            slots: int32 `[all rows, positions]`, each token's `page * 64 + slot`.
            rows: `[sequences]`.
            lengths: `[sequences]`, the tokens seen before the new ones.
            counts: `[sequences]`, the new tokens, none above `max_tokens`.
        """
        table, all_lengths, residual_starts, residuals = (x[: len(rows)] for x in self._tables)
        offsets = self._offsets[: len(rows) + 1]
        blocks = slots[:, ::PAGE_TOKENS].index_select(0, rows) // PAGE_TOKENS
        if self._gaps is not None:
            start, size = self._gaps.index_select(0, rows).split(1, 1)
            columns = self._columns + size * (self._columns >= start)
            blocks = blocks.gather(1, columns.clamp_(max=len(self._columns) - 1))
            lengths = lengths - PAGE_TOKENS * size[:, 0]
        torch.add(self._heads, blocks[:, None], alpha=len(self._heads), out=table)
        all_lengths.copy_(lengths[:, None])
        torch.cumsum(counts, 0, dtype=torch.int32, out=offsets[1:])
        torch.index_select(self._residual_starts, 0, rows, out=residual_starts)
        residuals.copy_(rows)
        return Batch(table, all_lengths, offsets, residual_starts, residuals, max_tokens)

    def _join_residuals(self, spec: LayerSpec, rows: int, device: torch.device) -> list[Pages]:
        """One buffer holds all layers' residual windows, so that sinks are copied in one step."""
        pages = rows * spec.heads * spec.format.residual_pages
        keys = Pages.empty(spec.format.residual, spec.dim, True, device)
        values = Pages.empty(spec.format.residual, spec.dim, False, device)
        keys.grow(pages * len(self.layers))
        values.grow(pages * len(self.layers))
        for index, layer in enumerate(self.layers):
            layer.residual_keys.data = keys.data[index * pages : (index + 1) * pages]
            layer.residual_values.data = values.data[index * pages : (index + 1) * pages]
        return [keys, values]
