"""The stored form of packed matrices, and how both hosts read it into the kernels' layout."""

import weakref
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from accel import options
from accel.errors import AccelError
from accel.io.packing_config import DENSE, HEAD, TIED, MatrixConfig, PackingConfig
from accel.io.shards import Shards
from accel.runtime.kernel_checks import check_weight
from quant import bits
from quant.grids import Grid
from quant.head import Head, Thin
from quant.methods import archead, rrq
from quant.packed import PackedWeight, slabs
from quant.weights import Weight

# What follows a module's name. A load without accel fails on the shape of `weight`.
PLANES = ("weight", "weight_residual1", "weight_residual2", "weight_residual3")
SCALES = "weight_scales"
HEAD_PARTS = ("weight", SCALES, "weight_left", "weight_left_scales", "weight_right")


def rrq_tensors(dense: torch.Tensor) -> dict[str, torch.Tensor]:
    """What is stored for `dense` `[outputs, inputs]`."""
    outputs, inputs = dense.shape
    encoded = (rrq.encode(dense[rows]) for rows in slabs(outputs, inputs))
    parts = zip(*((*planes, scales) for planes, scales in encoded), strict=True)
    return dict(zip((*PLANES, SCALES), map(torch.cat, parts), strict=True))


def head_tensors(packed: archead.Packed) -> dict[str, torch.Tensor]:
    return {name: x for name, x in zip(HEAD_PARTS, packed[1:], strict=True) if x is not None}


class PackedFiles:
    def __init__(self, paths: Sequence[str | Path], description: PackingConfig) -> None:
        self.description, self._paths, self._shards = description, paths, Shards(paths)
        self._held: weakref.WeakValueDictionary[Any, Weight] = weakref.WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedFiles, (self._paths, self.description)

    def owns(self, tensor: str) -> bool:
        """Whether a host's own loader must leave this tensor alone."""
        module, _, part = tensor.rpartition(".")
        return module in self.description.modules and part.startswith("weight")

    def weight(
        self,
        name: str,
        device: torch.device,
        dtype: torch.dtype,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Weight:
        """A module's matrix or a part of it, which is shared while someone holds it.

        `columns` must start with a group.
        """
        entry = self.description.modules[name]
        if entry.method == TIED:
            return self.weight(HEAD, device, dtype, rows, columns)
        key = (name, device, dtype, rows or range(entry.outputs), columns or range(entry.inputs))
        if (found := self._held.get(key)) is None:
            self._held[key] = found = self._read(entry, *key)
            for part in (
                found,
                found.thin.left if isinstance(found, Head) and found.thin else None,
            ):
                if isinstance(part, PackedWeight):
                    check_weight(part)
        return found

    def _read(
        self,
        entry: MatrixConfig,
        name: str,
        device: torch.device,
        dtype: torch.dtype,
        rows: range,
        columns: range,
    ) -> Weight:
        own, groups = slice(rows.start, rows.stop), -(-entry.inputs // entry.group)

        def part(suffix: str, kind: torch.dtype, *shape: int) -> torch.Tensor:
            return self._checked(f"{name}.{suffix}", kind, (entry.outputs, *shape))[own]

        shape, place = (len(rows), len(columns)), (device, dtype)
        if entry.method == DENSE:
            table = self._checked(f"{name}.weight", None, (entry.outputs, entry.inputs))[own]
            # A CPU computes in float32 from any dtype, and widening would only add traffic.
            is_kept = device.type == "cpu" and dtype is torch.float32
            return Weight(table.to(device, table.dtype if is_kept else dtype))
        if entry.method == options.RRQ:
            width = entry.bits or self.description.weight_bits or 8
            first, last = columns.start // entry.group, -(-columns.stop // entry.group)
            planes = [
                part(suffix, torch.uint8, groups * entry.group // 4)
                .unflatten(1, (groups, -1))[:, first:last]
                .flatten(1)
                for suffix in PLANES[: width // rrq.PLANE_BITS]
            ]
            scales = part(SCALES, torch.float16, groups, 2)[:, first:last]
            return PackedWeight(
                Grid(width, entry.group), shape, partial(_joined, planes, scales), *place
            )

        nibbles, scales = (
            part("weight", torch.uint8, groups * entry.group // 2),
            part(SCALES, torch.uint8, groups, 1),
        )
        grid = Grid(4, entry.group, entry.unit, entry.centre or 0)
        head = Head(grid, shape, lambda some: (bits.unpack(nibbles[some], 4), scales[some]), *place)
        if entry.method != options.INT4_HEAD:
            right = self._checked(
                f"{name}.weight_right", torch.float32, (archead.RANK, entry.inputs)
            )
            if entry.method == options.ARCHEAD:
                codes, lines = (
                    part("weight_left", torch.uint8, archead.RANK),
                    part("weight_left_scales", torch.float16, 1, 2),
                )
                left: Weight = PackedWeight(
                    archead.LEFT_GRID,
                    (len(rows), archead.RANK),
                    lambda some: (codes[some], lines[some]),
                    *place,
                )
            else:
                halves = part("weight_left", torch.float16, archead.RANK)
                left = Weight(halves if device.type == "cpu" else halves.to(*place))
            head.thin = Thin(left, right.to(device, copy=True))
        if entry.exact and self.description.shortlist:
            head.exact, head.shortlist = (
                self.weight(entry.exact, *place, rows),
                self.description.shortlist,
            )
        return head

    def _checked(self, name: str, dtype: torch.dtype | None, shape: Sequence[int]) -> torch.Tensor:
        self._shards.require(name, shape)
        tensor = self._shards.finite(name)
        if dtype and tensor.dtype is not dtype:
            raise AccelError(f"{name} in {self._shards.folder} is {tensor.dtype}, not {dtype}")
        return tensor


def _joined(
    planes: Sequence[torch.Tensor], scales: torch.Tensor, rows: slice
) -> tuple[torch.Tensor, torch.Tensor]:
    return rrq.joined([plane[rows] for plane in planes]), scales[rows]
