"""Blocks on a GPU: all rows in each launch, at padded sizes, with nothing read from the host."""

import functools

import torch
import torch.nn.functional as F

from drafters.block_drafter.live import LiveBlocks
from drafters.block_drafter.network import FastNetwork
from drafters.block_drafter.ring import Rings, keys_for
from drafters.dflash.shape import LayerMask
from drafters.kernels.block_layer import BlockLayer
from quant.kernels import linears, rms_norm
from quant.kernels.decoder import finish_layer
from quant.kernels.rope import rotate


class BatchBlocks(LiveBlocks):
    """The rows' contexts are in their rings already. A CUDA graph can capture all of this.

    Args:
        rows: `[n, 4 + any]`: each row's anchor, its position, the ring, how many tokens that has
            stored, and then the row's `_extra_ids`.
        keys: the cells to attend to. They cover each row's window and its block.
    """

    def __init__(self, source: FastNetwork, rings: Rings, rows: torch.Tensor, keys: int) -> None:
        super().__init__(source, rows[:, 0])
        self._rows, self._kv, block = rows, rings.kv, self.shape.block
        position, ring, stored = rows[:, 1:4].split(1, 1)
        # Each key's distance from the anchor. The block's own keys come last.
        self._offsets = torch.arange(block - keys, block, device=rows.device)
        self._angles = self.shape.angles(
            (position + self._offsets[-block:]).flatten(), source.dtype
        )
        counted = stored + self._offsets
        self._cells, self._is_stored = (
            ring * rings.capacity + counted % rings.capacity,
            counted >= 0,
        )
        self._block_cells = self._cells[:, -block:].flatten()
        self._windows: dict[tuple[int, bool, bool], tuple[torch.Tensor, torch.Tensor]] = {}

    def layer(self, index: int, x: torch.Tensor) -> torch.Tensor:
        rows, layer, source = x.flatten(0, 1), self._source.layers[index], self._source
        if source.reader:
            cross, kv = source.reader.before(index), self._kv[index - len(source.layers)]
            queries = cross.queries(rows, self._angles)
            rows = cross.add(rows, self._attend(queries, kv, *self._window(layer, is_cross=True)))
        d = layer.weights
        assert d.query_norm and d.key_norm
        projected = linears(rows, (d.query, d.key, d.value), d.attention_norm)
        q, k, v = (part.unflatten(1, (-1, layer.dim)) for part in projected)
        both = torch.cat((rms_norm(q, d.query_norm), rms_norm(k, d.key_norm)), 1)
        q, k = rotate(both, *self._angles).split((q.shape[1], k.shape[1]), 1)
        self._kv[index].index_copy_(0, self._block_cells, torch.stack((k, v), 1).nan_to_num_())
        attended = self._attend(q, self._kv[index], *self._window(layer, is_cross=False))
        return finish_layer(d, rows, attended).view(x.shape)

    @functools.cached_property
    def _extra_ids(self) -> torch.Tensor | None:
        return self._rows[:, 4:] if self._rows.shape[1] > 4 else None

    def _window(self, layer: BlockLayer, is_cross: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """The cells `[n * keys]` that the layer attends to, and a mask for `_attend`."""
        if (kind := (layer.window, layer.is_causal, is_cross)) not in self._windows:
            has_context = is_cross or self._source.fuse is not None
            keys = keys_for(layer.window, layer.block) if has_context else layer.block
            offsets = self._offsets[-keys:]
            distances = offsets[-layer.block :, None] - offsets
            allowed = LayerMask(layer.window, layer.is_causal).allows(distances)
            allowed = allowed & (offsets < 0) if is_cross else allowed
            allowed = allowed.repeat(self.shape.heads // self.shape.kv_heads, 1)
            mask = allowed & self._is_stored[:, None, None, -keys:]
            self._windows[kind] = self._cells[:, -keys:].flatten(), mask
        return self._windows[kind]

    def _attend(
        self, queries: torch.Tensor, kv: torch.Tensor, cells: torch.Tensor, mask: torch.Tensor
    ) -> torch.Tensor:
        """`[n * block, heads * dim]`, for `queries` `[n * block, heads, dim]`.

        The heads of a group become rows, since not every kernel that takes a mask takes groups.

        Args:
            kv: `[cells, 2, kv_heads, dim]`.
            mask: `[n, 1, group * block, keys]`.
        """
        shape, count = self.shape, len(self.anchors)
        keys, values = kv.index_select(0, cells).unflatten(0, (count, -1)).permute(2, 0, 3, 1, 4)
        queries = queries.reshape(count, shape.block, shape.kv_heads, -1, shape.dim)
        queries = queries.permute(0, 2, 3, 1, 4).flatten(2, 3).contiguous()
        out = F.scaled_dot_product_attention(queries, keys, values, mask)
        return (
            out.unflatten(2, (-1, shape.block))
            .permute(0, 3, 1, 2, 4)
            .reshape(count * shape.block, -1)
        )
