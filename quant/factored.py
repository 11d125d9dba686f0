"""A matrix that is the product of two thin ones."""

from collections.abc import Callable, Sequence

import torch
from torch.utils.weak import WeakIdKeyDictionary

from quant.weights import Matrix, Weight

Product = Callable[[torch.Tensor, Weight], torch.Tensor]
# By each input that is still alive: the first factor that it last met, its version, the product.
_products = WeakIdKeyDictionary()


class FactoredWeight(Weight):
    """`second @ first`, each in any format. Matrices that read one input share their `first`.

    Args:
        first: the right factor `[rank, inputs]`.
        second: the left factor `[outputs, rank]`, which holds the bias.
        leads: whether it runs before the others that share `first`, and counts that one's bytes.
    """

    def __init__(self, first: Weight, second: Weight, leads: bool = True) -> None:
        if first.outputs != second.inputs:
            raise ValueError(f"the factors' ranks are {first.outputs} and {second.inputs}")
        self.first, self.second, self.leads = first, second, leads
        self.outputs, self.inputs = second.outputs, first.inputs
        self.dtype, self.tiled = second.dtype, first.tiled and second.tiled

    @property
    def bias(self) -> torch.Tensor | None:
        return self.second.bias

    @bias.setter
    def bias(self, bias: torch.Tensor | None) -> None:
        self.second.bias = bias

    def thin(self, x: torch.Tensor, product: Product) -> torch.Tensor:
        """`product(x, first)`, `[..., rank]`. A stock forward calls the siblings one by one, so
        the leader leaves its result for the others."""
        if torch.compiler.is_compiling() or x.requires_grad:
            return product(x, self.first)
        key = (self.first, None if x.is_inference() else x._version)
        if self.leads or (found := _products.get(x)) is None or found[0] != key:
            _products[x] = found = (key, product(x, self.first))
        thin: torch.Tensor = found[1]
        return thin

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        return self.second.multiply(self.first.multiply(x))

    def dense(self) -> torch.Tensor:
        return (self.second.dense().float() @ self.first.dense().float()).to(self.dtype)

    def assign(self, dense: torch.Tensor) -> None:
        raise ValueError("low-rank weights cannot be overwritten; compress the new checkpoint")

    def tensors(self) -> list[torch.Tensor]:
        return self.second.tensors() + (self.first.tensors() if self.leads else [])

    def describe(self) -> Matrix:
        factors = {"first": self.first.descriptor, "second": self.second.descriptor}
        return Matrix(outputs=self.outputs, inputs=self.inputs, **factors)


def factors_of(weight: Weight) -> tuple[Weight, ...]:
    """The matrices that an input meets in turn. A whole matrix has only itself."""
    return (weight.first, weight.second) if isinstance(weight, FactoredWeight) else (weight,)


def second_factors(weights: Sequence[Weight], first: Weight) -> list[Weight]:
    """Of joined projections, which must all begin with `first`."""
    seconds = [x.second for x in weights if isinstance(x, FactoredWeight) and x.first is first]
    if len(seconds) != len(weights):
        raise ValueError("joined projections differ in their first factor")
    return seconds
