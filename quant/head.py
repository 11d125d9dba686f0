"""A quantized output head: packed codes, a low-rank term, and exact logits for the top tokens."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from quant import native
from quant.packed import PackedWeight
from quant.weights import Matrix, Weight

# Exact rows are gathered for this many rows of logits at a time.
SHORTLIST_ROWS = 256


class LowRank(NamedTuple):
    """The low-rank term: `left` `[outputs, rank]` times `right` `[rank, inputs]`."""

    left: Weight
    right: torch.Tensor


class Head(PackedWeight):
    """The matrix is its codes plus `low_rank`. Set the attributes before the first use.

    Attributes:
        exact: the unquantized table, if that is in memory anyway. Each row's `shortlist`
            largest logits are then recomputed from it, and `rows` gives its rows.
    """

    low_rank: LowRank | None = None
    exact: Weight | None = None
    shortlist = 0

    def tensors(self) -> list[torch.Tensor]:
        low_rank = [*self.low_rank.left.tensors(), self.low_rank.right] if self.low_rank else []
        return super().tensors() + low_rank

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        logits = super().multiply(x)
        if self.low_rank:
            thin = F.linear(x.float(), self.low_rank.right)
            logits += self.low_rank.left.multiply(thin.to(x.dtype))
        if self.exact:
            inputs = x.contiguous().view(-1, x.shape[-1]).split(SHORTLIST_ROWS)
            outputs = logits.view(-1, self.outputs).split(SHORTLIST_ROWS)
            for states, scores in zip(inputs, outputs, strict=True):
                ids = scores.topk(min(self.shortlist, self.outputs), sorted=False).indices
                exact = (self.exact.rows(ids) @ states[..., None])[..., 0]
                scores.scatter_(1, ids, exact if self.bias is None else exact + self.bias[ids])
        return logits

    def reference_rows(self, ids: torch.Tensor) -> torch.Tensor:
        if self.exact:
            return self.exact.reference_rows(ids)
        rows = super().reference_rows(ids)
        if self.low_rank:
            rows += self.low_rank.left.reference_rows(ids).float() @ self.low_rank.right
        return rows

    def describe(self) -> Matrix:
        matrix = super().describe()
        if self.low_rank:
            matrix.left, matrix.right = (
                self.low_rank.left.descriptor,
                native.span(self.low_rank.right),
            )
        if self.exact:
            matrix.exact, matrix.shortlist = self.exact.descriptor, self.shortlist
        return matrix
