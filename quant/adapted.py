"""A matrix with a low-rank adapter (LoRA, Hu et al., arXiv 2106.09685), which is not merged."""

from collections.abc import Sequence

import torch

from quant.weights import Matrix, Weight


class AdaptedWeight(Weight):
    """`base + up @ down`. It shares the base, which may have any format, with whoever has that.

    Args:
        down: `[rank, inputs]`.
        up: `[outputs, rank]`.
    """

    def __init__(self, base: Weight, down: torch.Tensor, up: torch.Tensor) -> None:
        if (up.shape, down.shape[1]) != ((base.outputs, len(down)), base.inputs):
            raise ValueError(f"the adapter does not fit a {base.outputs} x {base.inputs} matrix")
        self.base, self.down, self.up = base, Weight(down), Weight(up)
        self.outputs, self.inputs, self.dtype = base.outputs, base.inputs, base.dtype
        self.tiled = base.tiled and self.down.tiled

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        return self.products(x, [self])[0]

    def products(self, x: torch.Tensor, weights: Sequence[Weight]) -> list[torch.Tensor]:
        bases = [own.base if isinstance(own, AdaptedWeight) else own for own in weights]
        return [
            out + own.up.multiply(own.down.multiply(x)) if isinstance(own, AdaptedWeight) else out
            for own, out in zip(weights, self.base.products(x, bases), strict=True)
        ]

    def tensors(self) -> list[torch.Tensor]:
        return self.down.tensors() + self.up.tensors()

    def describe(self) -> Matrix:
        matrix = Matrix.from_buffer_copy(self.base.descriptor.contents)
        matrix.down, matrix.up = self.down.descriptor, self.up.descriptor
        return matrix
