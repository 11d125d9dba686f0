"""SigmaScale (arXiv 2606.07098): truncation between learned scales of the rows and the columns.

Truncating `a * W * b` only projects its shorter side on the leading eigenvectors of that side's
Gram matrix. So a step needs one `eigh` of that size and no SVD, and the gradient has a closed form
in which only gaps between kept and dropped eigenvalues occur. So it needs no added noise.

The paper takes 1,000 small steps from scales of 1. Here the columns start at their inputs' size,
which is the optimum for uncorrelated inputs, and a few large steps follow.
"""

import torch

STEPS, LEARNING_RATE = 12, 0.1
# Gaps between eigenvalues are taken to be at least this share of the kept one.
LEAST_GAP = 1e-3


def factors(
    dense: torch.Tensor, metric: torch.Tensor, rank: int, steps: int = STEPS
) -> tuple[torch.Tensor, torch.Tensor]:
    """See `LOW_RANK_METHODS`. They are those of the best of `steps` + 1 iterates."""
    problem = Truncation(dense, metric, rank)
    sizes = metric.diagonal().log() / 2
    logs = [dense.new_zeros(len(dense)), sizes - sizes.mean()]
    optimizer = torch.optim.Adam(logs, LEARNING_RATE, betas=(0.7, 0.95), eps=1e-12)
    best = None
    for step in range(steps + 1):
        loss, basis, gradients = problem.at(*logs)
        if best is None or loss < best[0]:
            best = loss, basis, [x.clone() for x in logs]
        if step == steps or not loss > 0:
            break
        for log, gradient in zip(logs, gradients, strict=True):
            log.grad = gradient / loss
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / steps)
        optimizer.step()
    assert best
    return problem.factors(best[1], *best[2])


class Truncation:
    """The loss of a truncation, by the logarithms `rows` `[outputs]` and `columns` `[inputs]`.

    Args:
        dense, metric, rank: as in `LOW_RANK_METHODS`.
    """

    def __init__(self, dense: torch.Tensor, metric: torch.Tensor, rank: int) -> None:
        self._rank, self._is_tall = rank, len(dense) > dense.shape[1]
        # The shorter side comes last. The loss has one fixed Gram matrix for each side.
        self._tall = dense if self._is_tall else dense.T
        if self._is_tall:
            self._long, self._short = dense.T @ dense, metric
        else:
            self._long, self._short = dense @ metric @ dense.T, torch.eye(len(dense)).to(dense)

    def at(
        self, rows: torch.Tensor, columns: torch.Tensor
    ) -> tuple[float, torch.Tensor, tuple[torch.Tensor, torch.Tensor]]:
        """The loss, the kept eigenvectors `[shorter side, rank]`, and the loss's two gradients."""
        long, short = (x.exp() for x in self._by_length(rows, columns))
        scaled, outer = self._tall * long[:, None] * short, short[:, None] * short
        values, vectors = torch.linalg.eigh(scaled.T @ scaled)
        dropped, kept = vectors[:, : -self._rank], vectors[:, -self._rank :]

        # With Q the projection on what is dropped, the loss is trace(Q P Q R).
        p, r = (self._long * outer) @ dropped, (self._short / outer) @ dropped
        pq, rq = p @ (dropped.T @ r), r @ (dropped.T @ p)
        loss = (dropped * pq).sum()

        # A change of the Gram matrix turns each dropped eigenvector toward each kept one.
        larger = values[-self._rank :, None]
        gaps = (larger - values[: -self._rank]).maximum(LEAST_GAP * larger).clamp(min=1e-30)
        turns = kept @ (kept.T @ (pq + rq) / gaps) @ dropped.T
        by_entry = (scaled @ (turns + turns.T)).mul_(scaled)
        by_short = 2 * ((dropped * (pq - rq)).sum(1) - by_entry.sum(0))
        return float(loss), kept, self._by_length(-2 * by_entry.sum(1), by_short)

    def factors(
        self, basis: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`basis` is what `at` gave. The longer side's scales cancel."""
        short, basis = self._by_length(rows, columns)[1].exp()[:, None], basis.flip(1)
        long_factor, short_factor = self._tall @ (basis * short), basis / short
        left, right = self._by_length(long_factor, short_factor)
        return left, right.T

    def _by_length(
        self, first: torch.Tensor, second: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Reorders a pair from rows and columns to the longer and the shorter side, and back."""
        return (first, second) if self._is_tall else (second, first)
