"""Means and second moments of a layer's queries, keys and values, averaged over positions.

RoPE's slow channels barely rotate within a short text, so statistics taken there are wrong at later
positions. We undo RoPE, gather statistics, and average their rotation over positions analytically.
"""

from dataclasses import dataclass

import torch

from kvcache.quantization.basis import Basis
from quant.kernels.rope import rotate


@dataclass(frozen=True)
class Moment:
    """For each head, in float64: `mean` `[heads, dim]` and `second` `[heads, dim, dim]`."""

    mean: torch.Tensor
    second: torch.Tensor

    def about(self, centre: torch.Tensor | None) -> torch.Tensor:
        """The second moment of the rows minus `centre` `[heads, dim]`."""
        if centre is None:
            return self.second
        gap = self.mean - centre.to(self.mean)
        return self.second - _outer(self.mean) + _outer(gap)

    def over_positions(self, frequencies: torch.Tensor, positions: int) -> "Moment":
        """The moment after RoPE at a uniform position below `positions`.

        Args:
            frequencies: `[dim / 2]`, in radians per position.
        """
        # In the complex coordinates (low + i·high, low - i·high), RoPE is a diagonal of phases.
        eye = torch.eye(len(frequencies), dtype=torch.complex128, device=self.mean.device)
        change = torch.kron(eye.new_tensor([[1, 1], [1j, -1j]]), eye) / 2**0.5
        rates = torch.cat((frequencies, -frequencies)).to(eye.device, torch.float64)

        def mean_phase(rate: torch.Tensor) -> torch.Tensor:
            size = torch.sinc(rate * positions / (2 * torch.pi)) / torch.sinc(rate / (2 * torch.pi))
            return size * torch.exp(0.5j * rate * (positions - 1))

        mean = (self.mean.to(eye) @ change * mean_phase(rates)) @ change.mH
        second = change.mH @ self.second.to(eye) @ change * mean_phase(rates - rates[:, None])
        return Moment(mean.real, (change @ second @ change.mH).real)


class MomentSum:
    """Accumulates a `Moment` on the CPU, since float64 is slow or missing on some devices."""

    def __init__(self) -> None:
        zero = torch.zeros((), dtype=torch.float64, device="cpu")
        self._weight = self._first = self._second = zero

    def add(self, rows: torch.Tensor, weights: torch.Tensor | None = None) -> None:
        """Adds `rows` `[n, heads, dim]`, with `weights` `[n, heads]` if they are unequal."""
        rows = rows.to("cpu", torch.float64)
        weights = torch.ones_like(rows[..., 0]) if weights is None else weights.to(rows)
        weighted = rows * weights[..., None]
        self._weight = self._weight + weights.sum(0)
        self._first = self._first + weighted.sum(0)
        self._second = self._second + torch.einsum("nhi,nhj->hij", weighted, rows)

    def result(self) -> Moment:
        weight = self._weight.clamp(min=1e-300)
        return Moment(self._first / weight[:, None], self._second / weight[:, None, None])


@dataclass(frozen=True)
class LayerMoments:
    """Queries are pooled by the KV head that they read. `scale` is the logits' factor."""

    queries: Moment
    keys: Moment
    values: Moment
    scale: float

    def sensitivity(self, keys: Basis) -> float:
        """See `Transform.sensitivity`."""
        dim = self.keys.mean.shape[-1]

        def trace(moment: torch.Tensor, matrix: torch.Tensor | None) -> torch.Tensor:
            matrix = torch.eye(dim, device=moment.device) if matrix is None else matrix
            matrix = matrix.to(moment)
            return (matrix * (moment @ matrix)).sum((-2, -1))

        stored = trace(self.keys.about(keys.mean), keys.encode) / dim
        return self.scale * float((stored * trace(self.queries.second, keys.decode)).max().sqrt())


class LayerRecorder:
    """Gathers `LayerMoments` from the tensors that enter a layer's attention.

    Args:
        frequencies: RoPE's, `[dim / 2]`, or None for a model without it.
        context: the positions to average over.
    """

    # The first tokens are outliers, and the residual window keeps them, so they are left out.
    SKIPPED = 4

    def __init__(self, frequencies: torch.Tensor | None, context: int, scale: float) -> None:
        self._frequencies = None if frequencies is None else frequencies.float().cpu()
        self._context, self._scale = context, scale
        self._queries, self._keys, self._values = MomentSum(), MomentSum(), MomentSum()

    def add(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Adds one sequence that starts at position 0: each is `[tokens, its heads, dim]`."""
        queries, keys = queries.float().cpu(), keys.float().cpu()
        if self._frequencies is not None:
            positions = torch.arange(len(keys), device=keys.device)
            angles = torch.outer(positions, self._frequencies).repeat(1, 2)
            queries, keys = (rotate(x, angles.cos(), -angles.sin()) for x in (queries, keys))
        self._queries.add(by_kv_head(queries[self.SKIPPED :], keys.shape[1]))
        self._keys.add(keys[self.SKIPPED :])
        self._values.add(values[self.SKIPPED :])

    def result(self) -> LayerMoments:
        queries, keys = self._queries.result(), self._keys.result()
        if self._frequencies is not None:
            queries, keys = (
                m.over_positions(self._frequencies, self._context) for m in (queries, keys)
            )
        return LayerMoments(queries, keys, self._values.result(), self._scale)


def by_kv_head(queries: torch.Tensor, heads: int) -> torch.Tensor:
    """`[tokens, query_heads, dim]` as `[tokens * group, heads, dim]`."""
    return queries.unflatten(1, (heads, -1)).transpose(1, 2).flatten(0, 1)


def _outer(rows: torch.Tensor) -> torch.Tensor:
    return rows[:, :, None] * rows[:, None, :]
