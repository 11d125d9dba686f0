"""The interface of a weight format: packs a matrix into stored tensors, and reads them back."""

from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple, TypeVar

import torch

from quant.grids import GROUP, Grid
from quant.weights import Weight

T = TypeVar("T")
# Rows that are rounded together. A CPU's trials should fit in its cache, and a GPU's fill it.
CPU_ROWS, GPU_ROWS = 1024, 32768


class StoredMatrix(NamedTuple):
    """The part of a stored matrix that one process reads.

    Attributes:
        shape: the whole matrix's outputs and inputs.
        rows, columns: this process's shard. `columns` starts at a group boundary.
        grid: the stored `group`, `unit` and `centre`, and the `bits` to read a nested format at.
        tensor: gives a stored tensor by its name, and checks its dtype and shape.
        device, dtype: those of the model.
        is_rotated: whether the codes multiply a rotated input.
    """

    shape: tuple[int, int]
    rows: range
    columns: range
    grid: Grid
    tensor: Callable[[str, torch.dtype, Sequence[int]], torch.Tensor]
    device: torch.device
    dtype: torch.dtype
    is_rotated: bool = False

    @property
    def groups(self) -> int:
        return -(-self.shape[1] // self.grid.group)

    def own_rows(self, name: str, dtype: torch.dtype, *row: int) -> torch.Tensor:
        """`[len(rows), *row]`, of a tensor that has a row for each output."""
        return self.tensor(name, dtype, (self.shape[0], *row))[self.rows.start : self.rows.stop]


class WeightFormat:
    """Its tensors' names start with "weight", and follow the module's name in a checkpoint.

    Args:
        rotates: whether to rotate the inputs, if it `can_rotate`.
        max_bits: the widest width of a nested format that is written.

    Attributes:
        is_calibrated: whether `pack` reads the second moment.
        refits: whether a matrix should first make up for the errors of those before it.
        widths: the bits at which a nested format can be read, in ascending order.
        bits: the width of any other, if its reader must be told.
        layer_bits: the default mean over a model's layers, if it leaves room for wider matrices.
        stored_as: its `method` in a checkpoint, if that is not its name.
        tables: the format of the embedding and the head beside such layers, if it is another.
        shared: the tensors that have no row for each output.
    """

    is_calibrated: ClassVar[bool] = False
    refits: ClassVar[bool] = False
    can_rotate: ClassVar[bool] = False
    rotates_by_default: ClassVar[bool] = False
    widths: ClassVar[tuple[int, ...]] = ()
    bits: ClassVar[int | None] = None
    layer_bits: ClassVar[float | None] = None
    group: ClassVar[int] = GROUP
    stored_as: ClassVar[str | None] = None
    tables: ClassVar[str | None] = None
    shared: ClassVar[tuple[str, ...]] = ()

    def __init__(self, rotates: bool = False, max_bits: int | None = None) -> None:
        self.rotates, self.max_bits = rotates, max_bits

    def pack(
        self, dense: torch.Tensor, moment: torch.Tensor
    ) -> tuple[dict[str, torch.Tensor], Grid | None]:
        """The tensors to store, and their grid if its `unit` and `centre` must be stored too.

        Args:
            dense: `[outputs, inputs]`, in a mapped file.
            moment: `[inputs, inputs]`, the second moment of the matrix's inputs, on the device to
                work on. A stack of experts may have one for each, `[experts, inputs, inputs]`.
                Without calibration it is empty.
        """
        raise NotImplementedError

    def read(self, stored: StoredMatrix) -> Weight:
        raise NotImplementedError

    def unread(self, bits: int) -> Sequence[str]:
        """The tensors that a nested format skips at this width."""
        return ()


def calibrated_slabs(
    dense: torch.Tensor, moment: torch.Tensor, prepare: Callable[[torch.Tensor], T]
) -> Iterator[tuple[slice, T]]:
    """Slices of the rows, each with what `prepare` made of its `[inputs, inputs]` moment."""
    moments = moment.view(-1, *moment.shape[-2:])
    size, step = len(dense) // len(moments), CPU_ROWS if moment.is_cpu else GPU_ROWS
    step = -(-size // -(-size // step))
    for start, own in zip(range(0, len(dense), size), moments, strict=True):
        prepared, end = prepare(own), start + size
        yield from ((slice(at, min(at + step, end)), prepared) for at in range(start, end, step))
