"""The head norms and RoPE that a layer's new queries and keys still need."""

from typing import NamedTuple

import torch

from quant.kernels import RMSNorm, rope_


class Rotary(NamedTuple):
    """The operands of `quant.kernels.rope_`. `cos` and `sin` are `[tokens, dim]`."""

    cos: torch.Tensor
    sin: torch.Tensor
    query_norm: RMSNorm | None = None
    key_norm: RMSNorm | None = None

    def apply_(self, queries: torch.Tensor, keys: torch.Tensor) -> None:
        """Rotates both, which are `[tokens, their heads, dim]`, in place."""
        rope_(queries, self.cos, self.sin, self.query_norm)
        rope_(keys, self.cos, self.sin, self.key_norm)
