"""Second moments of a matrix's inputs, and the least-squares fits that are made of them."""

import torch

# Damping, as shares of a channel's own moment and of the median channel's. A share of the mean, as
# in GPTQ, would drown all other channels where one has massive activations.
OWN_DAMPING, MEDIAN_DAMPING = 0.03, 0.2
# A refit's ridge is this many times the median moment, times the inputs for each token.
RIDGE = 20.0
# The moment is summed in square tiles, of which those below the diagonal are left out.
TILE = 2048
# A token counts as if its input were at most this many times as long as the median one.
LONGEST_TOKEN = 8.0
_RETRIES = 8


class Moment:
    """Sums `x.T @ x` in float32, from products in the dtype of `x`."""

    def __init__(self, inputs: int, device: torch.device) -> None:
        self._upper, self.tokens = torch.zeros(inputs, inputs, device=device), 0

    def add(self, x: torch.Tensor) -> None:
        """`x` is `[tokens, inputs]`."""
        tiles = [slice(first, first + TILE) for first in range(0, x.shape[1], TILE)]
        for index, rows in enumerate(tiles):
            for columns in tiles[index:]:
                self._upper[rows, columns] += x[:, rows].T @ x[:, columns]
        self.tokens += len(x)

    def mean(self) -> torch.Tensor:
        """`[inputs, inputs]`. Nothing may be added afterwards."""
        upper = self._upper.triu_().div_(max(1, self.tokens))
        del self._upper
        whole = upper + upper.T
        whole.diagonal().div_(2)
        return whole


def token_weights(x: torch.Tensor) -> torch.Tensor:
    """`[tokens, 1]`, what each token of `x` `[tokens, inputs]` is multiplied by before a fit.

    A token with massive activations has a massive output too, which the next norm shrinks. At its
    full length it would outweigh the whole text, and be fitted at the cost of all others.
    """
    lengths = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32)
    return (LONGEST_TOKEN * typical(lengths) / lengths).clamp(max=1).to(x.dtype)


def damped(moment: torch.Tensor, share: float = MEDIAN_DAMPING) -> torch.Tensor:
    """A copy of `moment` `[inputs, inputs]` in which no direction is free, not even a dead one."""
    result = moment.clone()
    result.diagonal().mul_(1 + OWN_DAMPING).add_(share * typical(moment.diagonal()))
    return result


def typical(sizes: torch.Tensor) -> torch.Tensor:
    """`[]`, the median of those `sizes` `[...]` that are not zero, or 1 if all are."""
    return sizes.where(sizes > 0, torch.nan).nanmedian().nan_to_num(1)


def cholesky(metric: torch.Tensor) -> torch.Tensor:
    """The lower factor of `metric` `[inputs, inputs]`, whose diagonal this may raise.

    A moment from 16-bit products can be indefinite, if its channels are nearly dependent.
    """
    for retry in range(_RETRIES):
        lower, failure = torch.linalg.cholesky_ex(metric)
        if not failure:
            return torch.as_tensor(lower)
        metric.diagonal().mul_(1 + OWN_DAMPING * 4**retry)
    raise ValueError("the moment of its inputs has no Cholesky factor")


def correction(moment: torch.Tensor, cross: torch.Tensor, tokens: int) -> torch.Tensor:
    """`[outputs, inputs]`, the ridge regression of a layer's missing output on its input.

    Added to the matrix, it makes up for earlier layers' errors, as in Qronos (arXiv 2505.11695).

    Args:
        moment: `[inputs, inputs]`, the mean of `x.T @ x` over `tokens`.
        cross: `[inputs, outputs]`, the mean of `x.T @ missing`.
    """
    ridged = damped(moment, MEDIAN_DAMPING + RIDGE * len(moment) / tokens)
    return torch.cholesky_solve(cross, cholesky(ridged)).T
