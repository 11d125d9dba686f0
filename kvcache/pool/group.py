"""Layers of one shape, which share a page table and one buffer of residual windows."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch

from kvcache.layer import Batch, Layer
from kvcache.quantization.codecs import PAGE_TOKENS
from kvcache.quantization.layout import Pages, Part

# Returns the context in which tensors are allocated.
Region = Callable[[], AbstractContextManager[object]]


class LayerGroup:
    """A server's page is one of our pages for each head. Each request row has a residual window.

    Args:
        layers: empty ones, which the group fills.
        pages, rows: how many the server has, with the padding page and row.
        discardable: allocates the pages and the residual windows.
    """

    def __init__(
        self, layers: Sequence[Layer], pages: int, rows: int, columns: int, discardable: Region
    ) -> None:
        self.layers, self.spec = layers, layers[0].spec
        heads, fmt, device = self.spec.heads, self.spec.format, layers[0].keys.data.device
        self._row_pages = heads * fmt.residual_pages
        with discardable():
            for layer in layers:
                layer.grow(pages * heads, 0)
            self._residuals = self._join_residuals(rows * self._row_pages)

        def zeros(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        # Where each row's residual window starts, between batches.
        self.residual_starts = zeros(rows, heads)
        self._tables = (zeros(rows, heads, columns), zeros(rows, heads), zeros(rows, heads))
        self._heads = torch.arange(heads, dtype=torch.int32, device=device)[:, None]
        windows = torch.arange(len(layers) * rows * heads, device=device).view(-1, rows, heads)
        first_pages = windows[:, 0].flatten() * fmt.residual_pages
        positions = torch.arange(fmt.sinks, device=device)
        self._sink_pages = (first_pages[:, None] + positions // PAGE_TOKENS).flatten()
        self._sink_places = (positions % PAGE_TOKENS).repeat(len(first_pages))

    @property
    def nbytes(self) -> int:
        pages = [*self._residuals, *(pool for layer in self.layers for pool in layer.pools)]
        held = (*(part.data for part in pages), *self._tables, self.residual_starts)
        return sum(tensor.nbytes for tensor in held)

    def sinks_of(self, row: int) -> list[Part]:
        """Where a row's sinks lie in the residual windows, for all layers at once."""
        pages = self._sink_pages + row * self._row_pages
        return [part for kv in self._residuals for part in kv.token_parts(pages, self._sink_places)]

    def batch(
        self,
        pages: torch.Tensor,
        lengths: torch.Tensor,
        offsets: torch.Tensor,
        rows: torch.Tensor,
        max_tokens: int,
    ) -> Batch:
        """Fills in the tables in place. `pages` is the server's page ids, `[sequences, columns]`.

        The others are as in `Batch`, but `lengths` is `[sequences]`.
        """
        table, all_lengths, residual_starts = (x[: len(rows)] for x in self._tables)
        torch.add(self._heads, pages[:, None], alpha=len(self._heads), out=table)
        all_lengths.copy_(lengths[:, None])
        torch.index_select(self.residual_starts, 0, rows, out=residual_starts)
        return Batch(table, all_lengths, offsets, residual_starts, rows, max_tokens)

    def _join_residuals(self, pages: int) -> list[Pages]:
        """One buffer holds all layers' residual windows, so that sinks are copied in one step."""
        # An empty layer has the right layout.
        joined = Layer(self.spec, self.layers[0].keys.data.device).residuals
        for side, whole in enumerate(joined):
            whole.grow(pages * len(self.layers))
            for index, layer in enumerate(self.layers):
                layer.residuals[side].data = whole.data[index * pages : (index + 1) * pages]
        return joined
