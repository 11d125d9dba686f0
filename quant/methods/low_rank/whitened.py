"""Truncation after whitening the inputs, as in SVD-LLM (arXiv 2403.07378).

No factors of the same rank have a smaller error in the metric.
"""

import torch

from quant.moments import cholesky


def factors(
    dense: torch.Tensor, metric: torch.Tensor, rank: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """See `LOW_RANK_METHODS`. The left factor is an orthonormal basis of the largest outputs."""
    whitened = dense @ cholesky(metric.clone())
    left = torch.linalg.eigh(smaller_gram(whitened))[1][:, -rank:].flip(1).float()
    if len(left) != len(dense):
        # A matrix of too low a rank leaves columns of zeros or noise, which QR completes.
        left = torch.linalg.qr(whitened @ left)[0]
    return left, left.T @ dense


def spectrum(dense: torch.Tensor, metric: torch.Tensor) -> torch.Tensor:
    """`[min(outputs, inputs)]`, descending: the error that dropping each component adds.

    Args:
        dense, metric: as in `factors`.
    """
    gram = smaller_gram(dense @ cholesky(metric.clone()))
    values: torch.Tensor = torch.linalg.eigvalsh(gram)
    return values.flip(0).clamp(min=0)


def smaller_gram(matrix: torch.Tensor) -> torch.Tensor:
    """`[n, n]` for the shorter side. In float32, a massive activation would drown the rest."""
    wide = matrix.double() if len(matrix) <= matrix.shape[1] else matrix.double().T
    return wide @ wide.T
