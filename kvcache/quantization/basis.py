"""The change of basis in which a layer's keys and values are stored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class Basis:
    """A row x is stored as `(x - mean) @ encode`. A stored y stands for `y @ decode.T + mean`.

    Attention never restores a row: it applies `decode` to the query (K) or to its output (V).

    Attributes:
        mean: float32 `[heads, dim]`, or None for zero.
        encode: float32 `[heads, dim, dim]`, `[1, dim, dim]` if shared, or None for the identity.
        decode: the inverse transpose of `encode`, in its shape.
    """

    mean: torch.Tensor | None = None
    encode: torch.Tensor | None = None
    decode: torch.Tensor | None = None

    @classmethod
    def of(
        cls, mean: torch.Tensor | None, encode: torch.Tensor, decode: torch.Tensor | None = None
    ) -> "Basis":
        """Takes any float dtype, shaped as above. Without `decode`, `encode` must be a rotation."""
        mean = None if mean is None else mean.float().contiguous()
        encode = encode.float().contiguous()
        return cls(mean, encode, encode if decode is None else decode.float().contiguous())

    def tensors(self) -> dict[str, torch.Tensor]:
        """The arguments with which `of` rebuilds this basis."""
        parts = {name: tensor for name, tensor in vars(self).items() if tensor is not None}
        if self.decode is self.encode:
            parts.pop("decode", None)
        return parts

    def to(self, device: torch.device) -> "Basis":
        return self._mapped(lambda tensor: tensor.to(device))

    def of_heads(self, heads: slice) -> "Basis":
        """The basis of just these heads. A matrix that all heads share stays shared."""
        return self._mapped(lambda tensor: tensor if len(tensor) == 1 else tensor[heads].clone())

    def _mapped(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Basis":
        parts = {name: change(tensor) for name, tensor in self.tensors().items()}
        encode = parts.get("encode")
        return Basis(parts.get("mean"), encode, parts.get("decode", encode))

    def store(self, rows: torch.Tensor, head: int) -> torch.Tensor:
        """One head's rows `[n, dim]` in this basis."""
        if self.mean is not None:
            rows = rows - self.mean[head]
        return rows if self.encode is None else rows @ self.encode[head % len(self.encode)]

    def restore(self, rows: torch.Tensor, head: int) -> torch.Tensor:
        """One head's stored rows `[n, dim]` in the model's basis."""
        if self.decode is not None:
            rows = rows @ self.decode[head % len(self.decode)].T
        return rows if self.mean is None else rows + self.mean[head]

    def restore_heads(self, rows: torch.Tensor) -> torch.Tensor:
        """All heads' stored rows `[heads, n, dim]` in the model's basis."""
        rows = rows if self.decode is None else rows @ self.decode.mT
        return rows if self.mean is None else rows + self.mean[:, None]


@dataclass(frozen=True)
class Transform:
    """One layer's bases.

    Attributes:
        sensitivity: the spread of the attention logits' error in the worst head, in nats, if
            rounding added noise as large as the keys themselves. Zero if unknown.
    """

    keys: Basis = field(default_factory=Basis)
    values: Basis = field(default_factory=Basis)
    sensitivity: float = 0.0

    def to(self, device: torch.device) -> "Transform":
        return Transform(self.keys.to(device), self.values.to(device), self.sensitivity)

    def of_heads(self, heads: slice) -> "Transform":
        return Transform(self.keys.of_heads(heads), self.values.of_heads(heads), self.sensitivity)


def to_tensors(transforms: Sequence[Transform]) -> dict[str, torch.Tensor]:
    """Serializes every layer's transform. docs/bundles.md has the names and shapes."""
    tensors = {
        f"layers.{index}.{kind}.{name}": tensor.cpu().clone()
        for index, transform in enumerate(transforms)
        for kind, basis in (("keys", transform.keys), ("values", transform.values))
        for name, tensor in basis.tensors().items()
    }
    return tensors | {"sensitivity": torch.tensor([t.sensitivity for t in transforms])}


def from_tensors(
    tensors: Mapping[str, torch.Tensor], layers: int, heads: int, dim: int
) -> list[Transform]:
    squares = [(1, dim, dim), (heads, dim, dim)]
    shapes: dict[str, Sequence[tuple[int, ...]]] = {"encode": squares, "decode": squares}
    shapes |= {"mean": [(heads, dim)], "sensitivity": [(layers,)]}
    for name, x in tensors.items():
        if x.shape not in shapes.get(name.rpartition(".")[2], []) or not x.isfinite().all():
            raise ValueError(f"{name} does not fit the geometry of the model, or is not finite")

    def basis(prefix: str) -> Basis:
        mean, decode = tensors.get(f"{prefix}.mean"), tensors.get(f"{prefix}.decode")
        return Basis.of(mean, tensors[f"{prefix}.encode"], decode)

    return [
        Transform(basis(f"layers.{index}.keys"), basis(f"layers.{index}.values"), sensitivity)
        for index, sensitivity in enumerate(tensors["sensitivity"].tolist())
    ]
