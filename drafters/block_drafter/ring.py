"""The K and V of all of a batch's rows in one buffer, with a ring of cells for each row."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F

from drafters.block_drafter.network import FastNetwork
from drafters.block_drafter.rows import RowState
from quant.kernels import linear, linears, rms_norm
from quant.kernels.rope import rotate
from quant.transfers import upload

# Fused attention kernels want the mask's rows aligned.
KEY_STEP = 64
# Prompts are projected about this many tokens at a time, which bounds the temporaries.
CHUNK_TOKENS = 8192


def keys_for(window: int, block: int) -> int:
    """Cells enough for a window and a block."""
    return window + block + -(window + block) % KEY_STEP


class Rings:
    """The token that a row stores as its n-th is in cell `n % capacity` of its ring.

    A block's own K and V take the cells after the stored ones, until the next tokens replace them.

    Attributes:
        kv: `[kv_layers, rings * capacity + 1, 2, kv_heads, dim]`. Masked cells must be finite too.
    """

    def __init__(self, source: FastNetwork) -> None:
        shape = source.network_shape
        self.capacity = keys_for(source.max_window, shape.block)
        size = (source.kv_layers, 0, 2, shape.kv_heads, shape.dim)
        self.kv = torch.zeros(size, dtype=source.dtype, device=source.device)
        cell = source.kv_layers * 2 * shape.kv_heads * shape.dim * source.dtype.itemsize
        self.ring_bytes = self.capacity * cell

    def __len__(self) -> int:
        return self.kv.shape[1] // self.capacity

    def grow(self, rings: int) -> None:
        """There is also one last cell, in no ring, for writes that must have no effect."""
        self.kv = F.pad(
            self.kv, (0, 0, 0, 0, 0, 0, 0, rings * self.capacity + 1 - self.kv.shape[1])
        )

    def store(self, source: FastNetwork, rows: Mapping[int, RowState]) -> None:
        """Writes the pending tokens of the row in each of these rings."""
        parts, cells, positions = [], list[int](), list[int]()
        for count, (ring, row) in enumerate(rows.items(), 1):
            row.trim(source.max_window)
            first = ring * self.capacity
            counted = range(row.stored, row.stored + row.pending)
            cells += (first + n % self.capacity for n in counted)
            positions += range(row.end - row.pending, row.end)
            parts += row.take()
            if len(cells) >= CHUNK_TOKENS or count == len(rows):
                at, position_ids = upload([cells, positions], self.kv.device)
                self.write(source, torch.cat(parts), at, position_ids)
                parts, cells, positions = [], [], []

    def write(
        self,
        source: FastNetwork,
        features: torch.Tensor,
        cells: torch.Tensor,
        positions: torch.Tensor,
    ) -> None:
        """`features` is `[tokens, aux_layers, hidden]`; `cells` and `positions` are `[tokens]`."""
        kv = self._project(source, features.to(self.kv), positions)
        self.kv.index_copy_(1, cells, kv.nan_to_num_())

    def _project(
        self, source: FastNetwork, features: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        """`[kv_layers, tokens, 2, kv_heads, dim]` for `features` `[tokens, aux_layers, hidden]`."""
        heads = self.kv.shape[3:]
        angles, found = source.network_shape.angles(positions, source.dtype), []
        if source.fuse:
            context = rms_norm(
                linear(features.flatten(1), source.fuse), source.layers[0].context_norm
            )
            keys, values = [], []
            for d in (layer.weights for layer in source.layers):
                k, v = (x.unflatten(1, heads) for x in linears(context, (d.key, d.value)))
                assert d.key_norm
                keys.append(rms_norm(k, d.key_norm))
                values.append(v)
            found.append(torch.stack((rotate(torch.stack(keys), *angles), torch.stack(values)), 2))
        if source.reader:
            assert source.tables.target_kv
            target_kv = source.tables.target_kv(features).to(self.kv)
            crosses = map(source.reader.before, range(len(source.layers)))
            found.append(torch.stack([torch.stack(x.kv(target_kv, angles), 1) for x in crosses]))
        return found[0] if len(found) == 1 else torch.cat(found)
