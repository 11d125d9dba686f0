"""How a layer's channels turn with the position, whichever of them do and however they pair up."""

from dataclasses import dataclass

import torch

from quant.kernels.rope import rotate

# A channel that changes by less than this share of its head is taken not to turn.
_STILL = 2e-5


@dataclass(frozen=True)
class Rope:
    """Channel `order[i]` turns towards channel `order[i + dim / 2]`.

    Attributes:
        frequencies: `[dim / 2]`, in radians per position. A pair that does not turn has 0.
        order: int64 `[dim]`.
    """

    frequencies: torch.Tensor
    order: torch.Tensor

    @classmethod
    def in_halves(cls, frequencies: torch.Tensor) -> "Rope":
        """Llama's layout, for `frequencies` `[dim / 2]`."""
        return cls(frequencies.float().cpu(), torch.arange(2 * len(frequencies), device="cpu"))

    @staticmethod
    def probe_positions(length: int) -> torch.Tensor:
        """Each is at most eight times the one before, so no angle's whole turns are in doubt."""
        powers = [8**n for n in range(length.bit_length()) if 8**n < length - 1]
        return torch.tensor([0, *powers, length - 1], device="cpu")

    @classmethod
    def measure(cls, keys: torch.Tensor, positions: torch.Tensor) -> "Rope | None":
        """From one token's `keys` `[n, heads, dim]` at `probe_positions` `[n]`.

        None if they do not change, or change by anything but a rotation.
        """
        keys, dim = keys.double() / keys.double().square().mean().sqrt(), keys.shape[2]
        turns = (keys - keys[0]).abs().amax((0, 1)) > _STILL
        # What one channel of a pair gains in energy, the other loses.
        gains = (keys.square() - keys[0].square()).flatten(0, 1).T[turns]
        gains /= gains.norm(dim=1, keepdim=True).clamp(min=1e-30)
        moving, pairs = turns.nonzero()[:, 0].tolist(), list[int]()
        costs = (gains @ gains.T).fill_diagonal_(torch.inf)
        for best in costs.flatten().argsort()[: 8 * dim].tolist():
            first, second = sorted(moving[n] for n in divmod(best, len(moving)))
            if first != second and first not in pairs and second not in pairs:
                pairs += (first, second)
        if not pairs:
            return None
        order = torch.tensor(pairs + sorted(set(range(dim)) - set(pairs))).view(-1, 2).T

        points = torch.complex(keys[..., order[0]], keys[..., order[1]])
        angles, rates = (points * points[0].conj()).sum(1).angle(), keys.new_zeros(dim // 2)
        for position, angle in zip(positions[1:].tolist(), angles[1:], strict=True):
            rates += ((angle - rates * position + torch.pi) % (2 * torch.pi) - torch.pi) / position
        rope = cls(rates.float(), order.flatten())
        error = (rope.undone(keys, positions) - keys[0]).square().mean().sqrt()
        return rope if error < 0.05 else None

    def undone(self, rows: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """`rows` `[n, heads, dim]` at `positions` `[n]`, as they would be at position 0."""
        angles = torch.outer(positions.to(rows), self.frequencies.to(rows)).repeat(1, 2)
        return rotate(rows[..., self.order], angles.cos(), -angles.sin())[..., self.order.argsort()]
