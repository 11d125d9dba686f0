"""The interface of a weight format: packs a matrix into stored tensors, and reads them back."""

from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import torch

from quant.grids import Grid
from quant.weights import Weight


class StoredMatrix(NamedTuple):
    """The part of a stored matrix that one process reads.

    Attributes:
        shape: the whole matrix's outputs and inputs.
        rows, columns: this process's shard. `columns` starts at a group boundary.
        grid: the stored `group`, `unit` and `centre`, and the `bits` to read a nested format at.
        tensor: gives a stored tensor by its name, and checks its dtype and shape.
        device, dtype: those of the model.
    """

    shape: tuple[int, int]
    rows: range
    columns: range
    grid: Grid
    tensor: Callable[[str, torch.dtype, Sequence[int]], torch.Tensor]
    device: torch.device
    dtype: torch.dtype

    @property
    def groups(self) -> int:
        return -(-self.shape[1] // self.grid.group)

    def own_rows(self, name: str, dtype: torch.dtype, *row: int) -> torch.Tensor:
        """`[len(rows), *row]`, of a tensor that has a row for each output."""
        return self.tensor(name, dtype, (self.shape[0], *row))[self.rows.start : self.rows.stop]


class WeightFormat:
    """Its tensors' names start with "weight", and follow the module's name in a checkpoint.

    Attributes:
        is_calibrated: whether `pack` reads the second moment. Only a head has one.
        widths: the bits at which a nested format can be read, in ascending order.
    """

    is_calibrated: ClassVar[bool] = False
    widths: ClassVar[tuple[int, ...]] = ()

    def pack(
        self, dense: torch.Tensor, moment: torch.Tensor
    ) -> tuple[dict[str, torch.Tensor], Grid | None]:
        """The tensors to store, and their grid if its `unit` and `centre` must be stored too.

        Args:
            dense: `[outputs, inputs]`, in a mapped file.
            moment: `[inputs, inputs]`, the second moment of the matrix's inputs.
        """
        raise NotImplementedError

    def read(self, stored: StoredMatrix) -> Weight:
        raise NotImplementedError

    def unread(self, bits: int) -> Sequence[str]:
        """The tensors that a nested format skips at this width."""
        return ()
