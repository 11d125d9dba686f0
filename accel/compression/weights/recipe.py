"""Which format each matrix of a model gets, and the packing of one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from accel.compression.weights.dense_checkpoint import DenseCheckpoint
from accel.errors import AccelError
from accel.io.packing_config import DENSE, TIED, MatrixConfig
from quant.methods import HEAD_FORMATS, WEIGHT_FORMATS
from quant.methods.scaled import ROTATION


class UnpackableError(AccelError):
    """No later run could pack these files either."""


class PackedMatrix(NamedTuple):
    """`tensors` are named as they follow the module's name in a checkpoint."""

    entry: MatrixConfig
    tensors: dict[str, torch.Tensor]


@dataclass(frozen=True)
class Recipe:
    """The options of the weights stage, and the layers' matrices that get another format."""

    head: str | None = None
    weights: str | None = None
    embedding: str | None = None
    weight_bits: int | None = None
    max_weight_bits: int | None = None
    weight_rotation: str | None = None
    calibration_tokens: int | None = None
    low_rank: float | None = None
    low_rank_method: str | None = None
    layer_bits: float | None = None
    exceptions: Mapping[str, str] = field(default_factory=dict)

    @property
    def rotates(self) -> bool:
        is_usual = self.weights and WEIGHT_FORMATS[self.weights].rotates_by_default
        return (self.weight_rotation or ("hadamard" if is_usual else "none")) == "hadamard"

    def methods(self, source: DenseCheckpoint) -> dict[str, str]:
        """The name of each matrix's format. The layers come first, and the head last."""
        tables = self.weights and (WEIGHT_FORMATS[self.weights].tables or self.weights)
        methods = dict.fromkeys(source.linears, str(self.weights)) | dict(self.exceptions)
        if self.low_rank and not self.weights:
            # Stacks of experts stay with the host.
            plain = source.checkpoint.anatomy.matrices
            tables, methods = DENSE, {name: DENSE for name in source.linears if name in plain}
        methods |= dict.fromkeys(source.tables, str(tables))
        if source.is_tied or self.weights:
            is_shared = source.is_tied and (not self.head or self.embedding == "packed")
            methods[source.embedding] = TIED if is_shared else tables or DENSE
        return methods | {source.head: str(self.head or tables)}

    def pack(
        self,
        source: DenseCheckpoint,
        names: Sequence[str],
        moment: torch.Tensor | None = None,
        dense: torch.Tensor | None = None,
    ) -> dict[str, PackedMatrix]:
        """Packs matrices that read one input as one, so that they share a grid and a rotation.

        Args:
            moment: as in `WeightFormat.pack`. Without it they are rounded plainly.
            dense: `[all outputs, inputs]`, to pack in place of the source's values.
        """
        method, parts = self.methods(source)[names[0]], [source.matrix(name) for name in names]
        if method in (DENSE, TIED):
            tensors = {"weight": parts[0]} if method == DENSE else {}
            return {names[0]: PackedMatrix(MatrixConfig(method, *parts[0].shape), tensors)}
        is_layer = names[0] in source.linears
        kind = (HEAD_FORMATS if self.head and names[0] == source.head else WEIGHT_FORMATS)[method]
        packer = kind(self.rotates, self.max_weight_bits) if is_layer else kind()
        if dense is None:
            dense = torch.cat(parts) if len(parts) > 1 else parts[0]
        try:
            tensors, grid = packer.pack(dense, torch.empty(0) if moment is None else moment)
        except ValueError as error:
            raise UnpackableError(f"cannot pack {' or '.join(names)}: {error}") from error
        entry = MatrixConfig(
            kind.stored_as or method,
            len(dense),
            dense.shape[1],
            kind.group,
            grid.unit if grid else None,
            grid.centre if grid else None,
            # The tables suffer most from few bits, so they are always read at full width.
            bits=kind.bits or (None if is_layer else max(kind.widths, default=None)),
            rotated=ROTATION in tensors or None,
        )
        if len(names) == 1:
            return {names[0]: PackedMatrix(entry, tensors)}
        packed, first = {}, 0
        for name, part in zip(names, parts, strict=True):
            rows, first = slice(first, first + len(part)), first + len(part)
            own = {k: (x if k in kind.shared else x[rows]).clone() for k, x in tensors.items()}
            packed[name] = PackedMatrix(replace(entry, outputs=len(part)), own)
        return packed
