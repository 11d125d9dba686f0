"""The basis in which keys are scanned, and how a query allocates bits to channels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from kvcache.calibration.moments import Moment, MomentSum
from kvcache.calibration.rope import Rope
from kvcache.quantization import planes


@dataclass(frozen=True)
class KeyBasis:
    """A key is scanned as `(key - mean) @ axes`. All tensors are float32.

    Attributes:
        mean, variances: `[heads, dim]`.
        axes: `[heads, dim, dim]`, a rotation, or None for the model's own channels.
    """

    mean: torch.Tensor
    variances: torch.Tensor
    axes: torch.Tensor | None = None

    @classmethod
    def of(cls, keys: Moment, uses_pca: bool) -> "KeyBasis":
        """Fits a basis to the keys' moment. With `uses_pca`, it uses their principal axes."""
        covariance, mean = keys.about(keys.mean).nan_to_num(), keys.mean.float().contiguous()
        if not uses_pca:
            return cls(mean, covariance.diagonal(0, 1, 2).float().clamp(min=0))
        variances, axes = torch.linalg.eigh(covariance)
        return cls(mean, variances.float().clamp(min=0), axes.float().contiguous())

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}

    def to(self, device: torch.device, heads: slice = slice(None)) -> "KeyBasis":
        return KeyBasis(**{name: x[heads].to(device) for name, x in self.tensors().items()})

    def keys(self, keys: torch.Tensor) -> torch.Tensor:
        """`[tokens, heads, dim]` in this basis."""
        return self.queries((keys - self.mean).transpose(0, 1)).transpose(0, 1)

    def queries(self, queries: torch.Tensor) -> torch.Tensor:
        """`[heads, group, dim]` in this basis."""
        return queries if self.axes is None else queries @ self.axes


def moment_of(
    keys: torch.Tensor, positions: torch.Tensor, rope: Rope | None, context: int
) -> Moment:
    """The moment of `keys` `[n, heads, dim]` at `positions` `[n]`, averaged over the context.

    Statistics of early positions would not suit later ones.
    """
    total, keys = MomentSum(), keys.float().cpu()
    if rope is None:
        total.add(keys)
        return total.result()
    total.add(rope.undone(keys, positions))
    return total.result().over_positions(rope, context)


def water_fill(queries: torch.Tensor, variances: torch.Tensor, bits: float) -> torch.Tensor:
    """Uint8 `[heads, dim]`: how many planes of each channel a head's queries read.

    Each plane cuts its channel's error to a quarter, so reverse water-filling takes planes in order
    of the remaining error. It stops at `bits`, which includes the scales.

    Args:
        queries: `[heads, group, dim]`, in the basis of `variances` `[heads, dim]`.
    """
    errors = (queries.square().sum(1) * variances).nan_to_num()
    left = 0.25 ** torch.arange(planes.PLANES, device=errors.device)
    order = (errors[:, None] * left[:, None]).flatten(1).argsort(descending=True, stable=True)
    is_read = (1 + planes.SCALE_BITS * (order < errors.shape[1])).cumsum(1) <= bits
    depths = torch.zeros_like(errors, dtype=torch.uint8)
    return depths.scatter_add_(1, order % errors.shape[1], is_read.byte())


def to_tensors(bases: Sequence[KeyBasis]) -> dict[str, torch.Tensor]:
    """Serializes every layer's basis."""
    names = bases[0].tensors() if bases else ()
    return {name: torch.stack([x.tensors()[name].cpu() for x in bases]) for name in names}


def from_tensors(
    tensors: Mapping[str, torch.Tensor], layers: int, heads: int, dim: int
) -> list[KeyBasis]:
    for name, tensor in tensors.items():
        wanted = (layers, heads, dim, dim) if name == "axes" else (layers, heads, dim)
        if tensor.shape != wanted or not tensor.isfinite().all():
            raise ValueError(f"the scan's {name} does not fit the geometry, or is not finite")
    return [KeyBasis(**{k: x[n].float() for k, x in tensors.items()}) for n in range(layers)]
