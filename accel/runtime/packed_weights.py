"""Reads a packed checkpoint's matrices into the kernels' layout."""

import hashlib
import weakref
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from accel.errors import AccelError
from accel.io.packing_config import RIGHT, TIED, MatrixConfig, PackingConfig
from accel.io.shards import Shards
from accel.runtime.kernel_checks import check_experts, check_weight
from quant.factored import FactoredWeight
from quant.grids import Grid
from quant.head import Head
from quant.methods.base import StoredMatrix
from quant.methods.scaled import ROTATION
from quant.packed import PackedWeight
from quant.weights import Weight


class PackedFiles:
    def __init__(self, paths: Sequence[str | Path], packing: PackingConfig) -> None:
        self.packing, self._paths, self._shards = packing, paths, Shards(paths)
        self._checked: set[str] = set()
        self._held: weakref.WeakValueDictionary[Any, Weight] = weakref.WeakValueDictionary()
        self._rotations: weakref.WeakValueDictionary[Any, torch.Tensor] = (
            weakref.WeakValueDictionary()
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedFiles, (self._paths, self.packing)

    def __contains__(self, tensor: str) -> bool:
        return tensor in self._shards.shapes

    def owns(self, tensor: str) -> bool:
        """Whether a host's own loader must leave this tensor alone."""
        module, _, part = tensor.rpartition(".")
        return module in self.packing.modules and part.startswith("weight")

    def weight(
        self,
        name: str,
        device: torch.device,
        dtype: torch.dtype,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Weight:
        """A module's matrix or a slice of it. Callers share one copy while any holds it.

        `columns` must start at a group boundary. Of two factors, `rows` cut only the left one and
        `columns` only the right one, so tensor parallelism needs no further exchange.
        """
        if not (right := self.packing.modules[name].right):
            return self.stored(name, device, dtype, rows, columns)
        first = self.stored(right, device, dtype, columns=columns)
        return FactoredWeight(first, self.stored(name, device, dtype, rows), right == name + RIGHT)

    def stored(
        self,
        name: str,
        device: torch.device,
        dtype: torch.dtype,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Weight:
        """As `weight`, but only the entry's own matrix, which may be one factor."""
        entry = self.packing.modules[name]
        if entry.method == TIED:
            return self.weight(self.packing.head_name, device, dtype, rows, columns)
        key = (name, device, dtype, rows or range(entry.outputs), columns or range(entry.inputs))
        if (found := self._held.get(key)) is None:
            self._held[key] = found = self._read(entry, *key)
            correction = found.low_rank.left if isinstance(found, Head) and found.low_rank else None
            for part in (found, correction):
                if isinstance(part, PackedWeight):
                    check_weight(part)
        return found

    def stack(self, name: str, experts: int, device: torch.device, dtype: torch.dtype) -> Weight:
        """A stack of experts as one matrix, for grouped products."""
        entry = self.packing.modules[name]
        found = self._read(entry, name, device, dtype, range(entry.outputs), range(entry.inputs))
        if not isinstance(found, PackedWeight) or isinstance(found, Head):
            raise AccelError(f"the experts {name} are in a format that runs only on a CPU")
        check_experts(found.operand, experts, dtype)
        return found

    def tensor(
        self, name: str, suffix: str, kind: torch.dtype | None, shape: Sequence[int]
    ) -> torch.Tensor:
        """One of a matrix's tensors, in the mapped file. It must have this dtype and shape."""
        self._shards.require(key := f"{name}.{suffix}", shape)
        # A stack of experts is read once for each of them.
        stored = self._shards.view(key) if key in self._checked else self._shards.finite(key)
        self._checked.add(key)
        if kind and stored.dtype is not kind:
            raise AccelError(f"{key} in {self._shards.folder} is {stored.dtype}, not {kind}")
        return stored

    def _read(
        self,
        entry: MatrixConfig,
        name: str,
        device: torch.device,
        dtype: torch.dtype,
        rows: range,
        columns: range,
    ) -> Weight:
        shape, tensor = (entry.outputs, entry.inputs), partial(self.tensor, name)
        if not entry.format:
            table = tensor("weight", None, shape)[
                rows.start : rows.stop, columns.start : columns.stop
            ]
            # A CPU computes in float32 from any dtype, and widening would only add traffic.
            is_kept = device.type == "cpu" and dtype is torch.float32
            return Weight(table.to(device, table.dtype if is_kept else dtype))
        bits = entry.bits or self.packing.weight_bits or 0
        grid = Grid(bits, entry.group, entry.unit, entry.centre or 0)
        place = (device, dtype, bool(entry.rotated))
        weight = entry.format.read(StoredMatrix(shape, rows, columns, grid, tensor, *place))
        if isinstance(weight, PackedWeight):
            weight.activation_bits = self.packing.chosen_activation_bits
            if weight.rotation is not None:
                # Siblings that hold the same tensor rotate their input once.
                digest = hashlib.sha256(tensor(ROTATION, None, shape[1:]).numpy().data).digest()
                key = (digest, device, columns)
                weight.rotation = self._rotations.setdefault(key, weight.rotation)
        if isinstance(weight, Head) and entry.exact and self.packing.shortlist:
            weight.exact = self.weight(entry.exact, device, dtype, rows)
            weight.shortlist = self.packing.shortlist
        return weight
