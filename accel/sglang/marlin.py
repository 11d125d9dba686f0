"""Runs a packed layer on SGLang's own kernels for compressed-tensors, which are mostly Marlin's.

They take 4-bit and 8-bit integers and NVFP4, on Ampere or later. The layer becomes what an export
would hold, and the first of each kind must agree with our Triton kernel.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from accel.errors import first_line, warn
from accel.io.compressed_weights import Scheme, converted, fits_marlin, scheme_of
from accel.runtime.packed_weights import PackedFiles
from accel.sglang.packed_method import Packed
from quant.kernels import backends
from quant.kernels.operand import headroom_for
from quant.kernels.rotation import rotated_input
from quant.methods.scaled import ROTATION

logger = logging.getLogger(__name__)

LEAST_CAPABILITY = (8, 0)
# Marlin has one kernel for up to 16 rows, and others for more.
CHECKED_ROWS = (1, 33)
# Both kernels round to 16 bits. One misplaced scale in a hundred gives more than this.
TOLERANCE = 0.03


class Shard(NamedTuple):
    """The part of a stored matrix that this rank has."""

    name: str
    rows: range
    columns: range


class Marlin(Packed):
    """`tensors` are `converted`'s, with the rows of all the fused projections."""

    def __init__(
        self,
        scheme: Scheme,
        tensors: dict[str, torch.Tensor],
        inputs: int,
        rotation: torch.Tensor | None,
        place: tuple[torch.device, torch.dtype],
    ) -> None:
        from sglang.srt.layers.quantization.compressed_tensors import schemes

        super().__init__([])
        self._rotation, outputs = rotation, len(tensors["weight_packed"])
        self._stock = (
            schemes.CompressedTensorsW4A16Fp4()
            if scheme.is_float
            else schemes.CompressedTensorsWNA16("group", scheme.bits, scheme.group)
        )
        # A module of its own, so that SGLang's loader does not look for its parameters.
        self._held = torch.nn.Module()
        with place[0]:
            self._stock.create_weights(
                self._held,
                output_size=outputs,
                input_size=inputs,
                output_partition_sizes=[outputs],
                input_size_per_partition=inputs,
                params_dtype=place[1],
                weight_loader=None,
            )
        for name, parameter in self._held.named_parameters():
            parameter.data.copy_(tensors[name])
        self._stock.process_weights_after_loading(self._held)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """`x` is `[tokens, inputs]`, and `bias` `[outputs]`."""
        x = rotated_input(x.contiguous(), self._rotation)
        out: torch.Tensor = self._stock.apply_weights(self._held, x, bias)
        return out

    def tensors(self) -> list[torch.Tensor]:
        return list(self._held.parameters())


class MarlinLayers:
    """Makes a model's layers, until one fails."""

    def __init__(self, files: PackedFiles, device: torch.device, dtype: torch.dtype) -> None:
        self._files, self._place = files, (device, dtype)
        self._passed: set[tuple[Any, ...]] = set()
        self._usual, self._asked, self._made = files.packing.weights, 0, 0
        self._is_usable = (
            device.type == "cuda"
            and dtype.itemsize == 2
            and backends.backend_on(device) == backends.TRITON
            and torch.cuda.get_device_capability(device) >= LEAST_CAPABILITY
        )

    def layer(self, shards: Sequence[Shard], ours: Callable[[], Packed]) -> Marlin | None:
        """None if these fused projections must stay on our kernels, as `ours` gives them."""
        self._asked += 1
        if not self._is_usable or not (scheme := self._scheme(shards)):
            return None
        inputs, rotations = len(shards[0].columns), [self._rotation(x) for x in shards]
        if any(not _is_same(rotations[0], other) for other in rotations):
            return None
        tensors = self._tensors(shards, scheme)
        kind = (scheme, tensors["weight_packed"].shape, rotations[0] is None)
        rotation = None if rotations[0] is None else rotations[0].to(self._place[0], copy=True)
        try:
            layer = Marlin(scheme, tensors, inputs, rotation, self._place)
            error = 0.0 if kind in self._passed else self._error(layer, ours(), inputs)
            fault = None if error < TOLERANCE else f"differs from ours by {error:.2g}"
        except Exception as failure:  # the compiler's and the driver's errors have no common base
            fault = f"fails: {first_line(failure)}"
        if fault:
            self._is_usable = False
            warn(f"packed weights run on accel's Triton kernel: SGLang's for {scheme} {fault}")
            return None
        self._passed.add(kind)
        self._made += 1
        return layer

    def announce(self) -> None:
        if self._asked and self._place[0].type == "cuda":
            text = "accel: %d of %d packed layers run on SGLang's kernels, and the others on ours"
            logger.info(text, self._made, self._asked)

    def _scheme(self, shards: Sequence[Shard]) -> Scheme | None:
        entries = [self._files.packing.modules[shard.name] for shard in shards]
        schemes = {scheme_of(replace(entry, rotated=None)) for entry in entries}
        if len(schemes) > 1 or not (scheme := schemes.pop()):
            return None
        # To widen most of the codes would take the memory that the user has chosen to save.
        is_small = all(x.bits == scheme.bits or x.name != self._usual for x in entries)
        outputs = sum(len(shard.rows) for shard in shards)
        return scheme if is_small and fits_marlin(outputs, len(shards[0].columns)) else None

    def _rotation(self, shard: Shard) -> torch.Tensor | None:
        if not (entry := self._files.packing.modules[shard.name]).rotated:
            return None
        whole = self._files.tensor(shard.name, ROTATION, torch.float32, [entry.inputs])
        return whole[shard.columns.start : shard.columns.stop]

    def _tensors(self, shards: Sequence[Shard], scheme: Scheme) -> dict[str, torch.Tensor]:
        dtype, entries = self._place[1], [self._files.packing.modules[x.name] for x in shards]
        gain = headroom_for(dtype) if entries[0].rotated else 1.0
        entries = [replace(entry, unit=gain * (entry.unit or 1.0)) for entry in entries]
        unit, parts = max(entry.unit or 0 for entry in entries), []
        for (name, rows, columns), entry in zip(shards, entries, strict=True):
            stored, group = [], entry.group
            for suffix, size in (("weight", group * (entry.bits or 0) // 8), ("weight_scales", 1)):
                shape = (entry.outputs, entry.inputs // group * size)
                whole = self._files.tensor(name, suffix, torch.uint8, shape)
                own = slice(columns.start // group * size, columns.stop // group * size)
                stored.append(whole[rows.start : rows.stop, own])
            parts.append(converted(entry, stored[0], stored[1], dtype, scheme, unit))
        joined = {
            key: torch.cat([x[key] for x in parts]) for key in ("weight_packed", "weight_scale")
        }
        whole_shape = torch.tensor(
            [len(joined["weight_packed"]), len(shards[0].columns)], device="cpu"
        )
        return parts[0] | joined | {"weight_shape": whole_shape}

    def _error(self, layer: Marlin, ours: Packed, inputs: int) -> float:
        seeded, errors = torch.Generator().manual_seed(0), []
        for rows in CHECKED_ROWS:
            x = torch.randn(rows, inputs, generator=seeded, device="cpu").to(*self._place)
            expected = ours.apply(None, x).float()
            errors.append((layer.apply(None, x) - expected).norm() / (expected.norm() + 1e-30))
        return float(torch.stack(errors).max())


def _is_same(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    return first is second or (first is not None and second is not None and first.equal(second))
