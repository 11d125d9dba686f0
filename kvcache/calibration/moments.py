"""Means and second moments of a layer's queries, keys and values, averaged over positions.

RoPE's slow channels barely rotate within a short text, so statistics taken there are wrong at later
positions. We undo RoPE, gather statistics, and average their rotation over positions analytically.
"""

from dataclasses import dataclass, replace

import torch

from kvcache.calibration.observed import AttentionLayer
from kvcache.calibration.rope import Rope
from kvcache.quantization.basis import Basis, Drift, Transform
from kvcache.quantization.codecs import PAGE_TOKENS, pages_for

# A drift costs attention a float32 row for each step, so it must cut the keys' variance this much.
MIN_DRIFT_GAIN = 1.5
# On SmolLM2, a step in every page gains 5% of KL, and one in 8 pages loses 20% at 2 bits.
MIN_DRIFT_PAGES, MAX_DRIFT_STEPS = 4, 256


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

    def over_positions(self, rope: Rope, positions: int) -> "Moment":
        """The moment after RoPE at a uniform position below `positions`."""
        change, rates = _phase_basis(rope)
        mean = (self.mean.to(change) @ change * _mean_phase(rates, positions)) @ change.mH
        second = change.mH @ self.second.to(change) @ change
        second = second * _mean_phase(rates - rates[:, None], positions)
        return Moment(mean.real, (change @ second @ change.mH).real)

    def in_steps(self, rope: Rope, steps: int, tokens: int) -> tuple[torch.Tensor, "Moment"]:
        """The best line through the turning mean, with a corner every `tokens`, and what is left.

        The corners are `[steps + 1, heads, dim]`.
        """
        change, rates = _phase_basis(rope)
        mean, triangle = self.mean.to(change) @ change, _mean_phase(rates, tokens).abs() ** 2
        # Least squares: a phase's product with one triangle, over that of neighbouring triangles.
        gain = triangle * 3 / (2 + (rates * tokens).cos())
        turns = torch.exp(1j * tokens * torch.outer(torch.arange(steps + 1, device="cpu"), rates))
        missed = (
            change * (mean.abs() ** 2 * (1 - gain * triangle).clamp(min=0))[:, None]
        ) @ change.mH
        left = Moment(torch.zeros_like(self.mean), self.about(self.mean) + missed.real)
        corners = (mean * gain * turns[:, None]) @ change.mH
        return corners.real, left.over_positions(rope, steps * tokens)


def _phase_basis(rope: Rope) -> tuple[torch.Tensor, torch.Tensor]:
    """In the coordinates (low + i·high, low - i·high), RoPE is a diagonal of phases, at rates."""
    eye = torch.eye(len(rope.frequencies), dtype=torch.complex128, device="cpu")
    change = torch.kron(eye.new_tensor([[1, 1], [1j, -1j]]), eye) / 2**0.5
    return change[rope.order.argsort()], torch.cat((rope.frequencies, -rope.frequencies)).double()


def _mean_phase(rates: torch.Tensor, positions: int) -> torch.Tensor:
    size = torch.sinc(rates * positions / (2 * torch.pi)) / torch.sinc(rates / (2 * torch.pi))
    return size * torch.exp(0.5j * rates * (positions - 1))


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
    """Queries are pooled by the KV head that they read.

    Attributes:
        unturned_keys: the keys before RoPE, of which `keys` is the average over the `context`.
    """

    queries: Moment
    keys: Moment
    values: Moment
    layer: AttentionLayer
    unturned_keys: Moment
    context: int

    def sensitivity(self, keys: Basis, moment: torch.Tensor | None = None) -> float:
        """See `Transform.sensitivity`. `moment` `[heads, dim, dim]` is of the centred keys."""
        moment = self.keys.about(keys.mean) if moment is None else moment
        stored = _trace(moment, keys.encode) / moment.shape[-1]
        noise = stored * _trace(self.queries.second, keys.decode)
        return self.layer.scale * float(noise.max().sqrt())

    def transform(self, keys: Basis, values: Basis) -> Transform:
        """Adds a drift to bases that centre, if that leaves much less of the keys to round."""
        rope, pages = (
            self.layer.rope,
            max(MIN_DRIFT_PAGES, -(-pages_for(self.context) // MAX_DRIFT_STEPS)),
        )
        plain = Transform(keys, keys if self.layer.is_latent else values, self.sensitivity(keys))
        if rope is None or self.layer.is_latent or keys.mean is None or keys.encode is None:
            return plain
        steps = -(-pages_for(self.context) // pages)
        means, left = self.unturned_keys.in_steps(rope, steps, pages * PAGE_TOKENS)
        before, after = (_trace(x, keys.encode) for x in (self.keys.about(keys.mean), left.second))
        if (before / after.clamp(min=1e-300)).mean() < MIN_DRIFT_GAIN:
            return plain
        table = ((means - keys.mean).transpose(0, 1) @ keys.encode.double()).transpose(0, 1)
        drift = Drift(table.float().contiguous(), pages, self.sensitivity(keys, left.second))
        return replace(plain, drift=drift)


class LayerRecorder:
    """Gathers `LayerMoments` over `context` positions, from what enters a layer's attention.

    Args:
        is_weighted: whether a key or value counts by the attention that it gets. Only the error of
            such tokens matters, and they are unlike the rest: OLMo-2's have values near zero.
    """

    # The first tokens are outliers, and the residual window keeps them, so they are left out.
    SKIPPED = 4
    # The residual window also serves the queries right after a token.
    NEAR = 16
    # Few tokens get most attention, so this share of the weight is spread over all.
    EVEN_SHARE = 0.2

    def __init__(self, layer: AttentionLayer, context: int, is_weighted: bool = False) -> None:
        self._layer, self._context, self._is_weighted = layer, context, is_weighted
        self._queries, self._keys, self._values = MomentSum(), MomentSum(), MomentSum()

    def add(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Adds one sequence that starts at position 0: each is `[tokens, its heads, dim]`."""
        weights = self._weights(queries, keys) if self._is_weighted else None
        queries, keys = queries.float().cpu(), keys.float().cpu()
        if rope := self._layer.rope:
            positions = torch.arange(len(keys), device=keys.device)
            queries, keys = rope.undone(queries, positions), rope.undone(keys, positions)
        self._queries.add(by_kv_head(queries[self.SKIPPED :], keys.shape[1]))
        self._keys.add(keys[self.SKIPPED :], weights)
        self._values.add(values[self.SKIPPED :], weights)

    def result(self) -> LayerMoments:
        queries, keys = self._queries.result(), (unturned := self._keys.result())
        if rope := self._layer.rope:
            queries, keys = (m.over_positions(rope, self._context) for m in (queries, keys))
        values = self._values.result()
        return LayerMoments(queries, keys, values, self._layer, unturned, self._context)

    def _weights(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """`[tokens - SKIPPED, heads]`, with a mean of 1 in each head that looks back at all."""
        tokens, heads, _ = keys.shape
        places = torch.arange(tokens, device=keys.device)
        ages = places[:, None] - places
        is_hidden = (ages < 0) | (ages >= (self._layer.window or tokens))
        received = []
        for group, own in zip(queries.float().chunk(heads, 1), keys.float().unbind(1), strict=True):
            logits = (group.transpose(0, 1) @ own.T * self._layer.scale).masked_fill(
                is_hidden, -torch.inf
            )
            received.append((logits.softmax(-1) * (ages >= self.NEAR)).sum((0, 1))[self.SKIPPED :])
        attended = torch.stack(received, 1)
        return self.EVEN_SHARE + (1 - self.EVEN_SHARE) * attended / attended.mean(0).clamp(
            min=1e-20
        )


def _trace(moment: torch.Tensor, matrix: torch.Tensor | None) -> torch.Tensor:
    """`[heads]`: the mean squared length of rows with this moment, after `matrix`."""
    matrix = torch.eye(moment.shape[-1], device=moment.device) if matrix is None else matrix
    return (matrix.to(moment) * (moment @ matrix.to(moment))).sum((-2, -1))


def by_kv_head(queries: torch.Tensor, heads: int) -> torch.Tensor:
    """`[tokens, query_heads, dim]` as `[tokens * group, heads, dim]`."""
    return queries.unflatten(1, (heads, -1)).transpose(1, 2).flatten(0, 1)


def _outer(rows: torch.Tensor) -> torch.Tensor:
    return rows[:, :, None] * rows[:, None, :]
