"""The shape of a model's attention. Bundles store it as their base model's `geometry`."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any

from accel.errors import AccelError
from kvcache.layer import LayerSpec
from kvcache.quantization.codecs import Format


@dataclass(frozen=True)
class AttentionSpec:
    """One layer that stores K and V. `LayerSpec` describes the fields that it shares.

    Attributes:
        head_dim, value_dim: as stored, which is padded to a multiple of 16.
        has_sinks: whether each head has a learned sink.
        sharers: how many later layers attend to these K and V, and store none.
        input_size: the channels of attention's input, which scorers read.
    """

    query_heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    value_dim: int = 0
    is_chunked: bool = False
    softcap: float = 0.0
    has_sinks: bool = False
    is_latent: bool = False
    sharers: int = 0
    input_size: int = field(default=0, compare=False)

    def __post_init__(self) -> None:
        vars(self)["value_dim"] = self.value_dim or self.head_dim

    def stored_as(self, fmt: Format) -> LayerSpec:
        shared = ("window", "is_chunked", "value_dim", "softcap", "is_latent")
        return LayerSpec(self.kv_heads, self.head_dim, fmt, **{k: vars(self)[k] for k in shared})

    @property
    def channels(self) -> int:
        """How many numbers one token stores."""
        return self.kv_heads * (self.head_dim + (0 if self.is_latent else self.value_dim))


@dataclass(frozen=True)
class ModelSpec:
    """`layers` leaves out recurrent layers, whose state takes `state_bytes` for each sequence."""

    model_type: str
    context: int
    layers: tuple[AttentionSpec, ...]
    state_bytes: int = 0

    @property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(layer.window for layer in self.layers)

    def full_attention(self, feature: str) -> AttentionSpec:
        """The shape that all layers without a window have, for a `feature` that needs one."""
        shapes = {replace(layer, sharers=0) for layer in self.layers if layer.window is None}
        if not shapes:
            raise AccelError(
                f"{feature} applies to full attention, and every layer has a sliding window"
            )
        if len(shapes) > 1:
            raise AccelError(
                f"{feature} needs full-attention layers of one shape, and these differ"
            )
        return shapes.pop()

    def bfloat16_bytes(self, tokens: int) -> int:
        """What transformers' bfloat16 cache holds for one sequence."""
        channels = sum(min(tokens, x.window or tokens) * x.channels for x in self.layers)
        return 2 * channels + self.state_bytes

    def geometry(self) -> dict[str, Any]:
        """A field has one value if all layers share it, and is left out if that is its default."""
        stored: dict[str, Any] = {"model_type": self.model_type}
        for item in fields(AttentionSpec):
            values = [getattr(layer, item.name) for layer in self.layers]
            if item.name == "value_dim":
                values = [x.value_dim * (x.value_dim != x.head_dim) for x in self.layers]
            if item.compare and item.name != "window" and (item.default is MISSING or any(values)):
                stored[item.name] = values[0] if len(set(values)) == 1 else values
        state = {"state_bytes": self.state_bytes} if self.state_bytes else {}
        return stored | {"context": self.context, "windows": list(self.windows)} | state

    @classmethod
    def from_geometry(cls, geometry: Mapping[str, Any]) -> "ModelSpec":
        columns = dict(geometry)
        model_type, context = columns.pop("model_type"), columns.pop("context")
        state_bytes, windows = columns.pop("state_bytes", 0), columns.pop("windows")
        if type(context) is not int:
            raise TypeError("the context must be a whole number")
        layers = (
            AttentionSpec(
                window=window_within(window, context),
                **{k: v[index] if isinstance(v, list) else v for k, v in columns.items()},
            )
            for index, window in enumerate(windows)
        )
        return cls(model_type, context, tuple(layers), state_bytes)


def window_within(window: int | None, context: int) -> int | None:
    """A window that is longer than the context, as Phi-3.5's is, hides nothing."""
    return window if window and window <= context else None
