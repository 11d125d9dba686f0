"""The change of basis in which a layer's keys and values are stored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from kvcache.quantization.codecs import PAGE_TOKENS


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
class Drift:
    """How RoPE turns the keys' mean with the position. Keys are stored without it.

    It goes by a token's place in its sequence, so it does not go with eviction, which moves tokens.

    Attributes:
        table: float32 `[steps, heads, dim]`, in the stored basis: the mean at every `pages` pages.
            It is interpolated between them, and stays at the last.
        sensitivity: as `Transform.sensitivity`, for keys without their drift.
    """

    table: torch.Tensor
    pages: int
    sensitivity: float = 0.0

    def at(self, head: int | torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """`[n, dim]` for `positions` `[n]`."""
        span, last = self.pages * PAGE_TOKENS, len(self.table) - 1
        before, after = (self.table[(positions // span + n).clamp(max=last), head] for n in (0, 1))
        return before.lerp(after, (positions % span / span)[:, None])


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
    drift: Drift | None = None

    def to(self, device: torch.device) -> "Transform":
        drift = self.drift and replace(self.drift, table=self.drift.table.to(device))
        return Transform(self.keys.to(device), self.values.to(device), self.sensitivity, drift)

    def of_heads(self, heads: slice) -> "Transform":
        drift = self.drift and replace(self.drift, table=self.drift.table[:, heads].contiguous())
        keys, values = self.keys.of_heads(heads), self.values.of_heads(heads)
        return Transform(keys, values, self.sensitivity, drift)


def to_tensors(transforms: Sequence[Transform]) -> dict[str, torch.Tensor]:
    """Serializes every layer's transform. docs/bundles.md has the names and shapes."""
    tensors = {"sensitivity": torch.tensor([t.sensitivity for t in transforms])}
    for index, t in enumerate(transforms):
        parts = {"keys": t.keys.tensors(), "values": t.values.tensors()}
        if t.values is t.keys:
            del parts["values"]
        if t.drift:
            parts["drift"] = {name: torch.as_tensor(x) for name, x in vars(t.drift).items()}
        for kind, named in parts.items():
            tensors |= {f"layers.{index}.{kind}.{k}": x.cpu().clone() for k, x in named.items()}
    return tensors


def from_tensors(
    tensors: Mapping[str, torch.Tensor], shapes: Sequence[tuple[int, int, int | None]]
) -> list[Transform]:
    """`shapes` has each layer's heads, key size and value size, which is None for a latent."""
    unread = dict(tensors)

    def take(name: str, *allowed: tuple[int, ...]) -> torch.Tensor:
        if (x := unread.pop(name)).shape not in allowed or not x.isfinite().all():
            raise ValueError(f"{name} does not fit the geometry of the model, or is not finite")
        return x

    def basis(prefix: str, heads: int, dim: int) -> Basis:
        squares = (1, dim, dim), (heads, dim, dim)
        mean = take(name, (heads, dim)) if (name := f"{prefix}.mean") in unread else None
        decode = take(name, *squares) if (name := f"{prefix}.decode") in unread else None
        return Basis.of(mean, take(f"{prefix}.encode", *squares), decode)

    def drift(prefix: str, heads: int, dim: int) -> Drift | None:
        if (name := f"{prefix}.table") not in unread:
            return None
        steps = max(1, unread[name].numel() // (heads * dim))
        table = take(name, (steps, heads, dim)).float().contiguous()
        if (pages := int(take(f"{prefix}.pages", ()))) < 1:
            raise ValueError(f"{prefix}.pages is not positive")
        return Drift(table, pages, float(take(f"{prefix}.sensitivity", ())))

    transforms = []
    for index, sensitivity in enumerate(take("sensitivity", (len(shapes),)).tolist()):
        (heads, dim, value_dim), layer = shapes[index], f"layers.{index}"
        keys = basis(f"{layer}.keys", heads, dim)
        values = basis(f"{layer}.values", heads, value_dim) if value_dim else keys
        transforms.append(Transform(keys, values, sensitivity, drift(f"{layer}.drift", heads, dim)))
    if unread:
        raise ValueError(f"{min(unread)} does not fit the geometry of the model")
    return transforms
