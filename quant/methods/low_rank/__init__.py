"""Ways to factor a matrix, by the names that `low_rank_method` takes."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from quant.registry import Registry

if TYPE_CHECKING:
    from torch import Tensor

# Each takes a float32 matrix `[outputs, inputs]`, a positive definite `metric` `[inputs, inputs]`
# and a rank. It gives `[outputs, rank]` and `[rank, inputs]`, with the largest components first.
# An error e of a row of their product costs `e @ metric @ e`.
LOW_RANK_METHODS: "Registry[Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]]" = Registry(
    {
        "whitened": "quant.methods.low_rank.whitened:factors",
        "sigmascale": "quant.methods.low_rank.sigmascale:factors",
    }
)
DEFAULT_METHOD = "whitened"
