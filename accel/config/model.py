"""All options of a loaded model, and the settings that they resolve to."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, cast

from accel.config.documents import DocumentOptions
from accel.config.draft import TIDE, DraftOptions
from accel.config.early_exit import ExitOptions, ExitSettings
from accel.config.eviction import EvictOptions, EvictSettings
from accel.config.kv import HADAMARD, KVOptions, KVSettings
from accel.config.scan import ScanOptions, ScanSettings
from accel.config.schema import FOLDER, NONE, Location, Options, options_of, overridden
from accel.config.weights import WeightOptions, WeightSettings

if TYPE_CHECKING:
    from torch import device as Device
    from torch import dtype as DType
else:
    Device = DType = Any

DTYPES = ("float32", "bfloat16", "float16")


class DeviceOptions(Options, total=False):
    """Device."""

    device: str | Device | None
    """As in transformers. The default is torch's default CUDA device, if there is one."""
    dtype: str | DType | None
    """float32, bfloat16 or float16 (default: the checkpoint's). A CPU always computes in float32,
    so there it applies to the stored weights only."""


class HubOptions(Options, total=False):
    """Hugging Face Hub."""

    revision: str | None
    """The branch, tag or commit to download."""
    subfolder: str | None
    """The folder inside the repository that holds the model."""
    token: str | bool | None
    """An access token. The default is that of `hf auth login`, or HF_TOKEN."""


def hub_options(options: HubOptions) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in options_of(HubOptions)}


class PlacementOptions(Options, total=False):
    """Device."""

    device_map: str | int | dict[str, Any] | Device | None
    """Spreads the layers over devices: auto, balanced or sequential, or in Python each module's
    device by its name. Layers on the CPU are also computed there."""
    cuda_graphs: bool | None
    """Whether decode steps on a GPU replay CUDA graphs (default: they do)."""


class AdapterOptions(Options, total=False):
    """Adapters."""

    adapter: Annotated[Location | None, FOLDER]
    """A PEFT adapter's folder or hub id, such as a LoRA's."""


class BundleOptions(Options, total=False):
    """Bundles."""

    base: Annotated[Location | None, FOLDER]
    """Where a bundle's base model is, if it has moved."""


class MethodOptions(
    KVOptions, EvictOptions, ScanOptions, DraftOptions, ExitOptions, DocumentOptions, WeightOptions
):
    """The options that both hosts take. They override a bundle's settings."""


class LoadOptions(
    MethodOptions, DeviceOptions, PlacementOptions, AdapterOptions, HubOptions, BundleOptions
):
    """The options of `accel.load`."""


@dataclass(frozen=True)
class Settings:
    """Resolved `MethodOptions`. A method that is off is None."""

    kv: KVSettings = field(default_factory=KVSettings)
    eviction: EvictSettings | None = None
    scan: ScanSettings | None = None
    draft: str | None = None
    weights: WeightSettings = field(default_factory=WeightSettings)
    draft_memory: str | None = None
    early_exit: ExitSettings | None = None
    unverified_blocks: float | None = None
    documents: str | None = None

    @property
    def bypasses_adapters(self) -> str | None:
        """The option, if any, under which the model's bare layers decide the output."""
        if self.unverified_blocks is not None:
            return "unverified_blocks"
        return TIDE if self.early_exit or self.draft == TIDE else None

    def overridden(self, options: MethodOptions, transform: str = HADAMARD) -> "Settings":
        """These settings, such as a bundle's, with validated options on top."""
        kv = KVSettings.resolve(options, self.kv, transform)
        # Eviction spares the tokens that a quantized cache keeps in its residual window.
        windows = {} if kv.is_exact else {"sinks": kv.sinks, "recent": kv.recent}
        draft = options.get("draft") or self.draft or NONE
        documents = options.get("documents") or self.documents or NONE
        return Settings(
            kv,
            EvictSettings.resolve(cast(EvictOptions, {**options, **windows}), self.eviction),
            ScanSettings.resolve(options, self.scan),
            None if draft == NONE else str(draft),
            overridden(self.weights, options),
            options.get("draft_memory") or self.draft_memory,
            # Drafts from early exits are lossless, so asking for them turns a bundle's exits off.
            ExitSettings.resolve(options, None if draft == TIDE else self.early_exit),
            options.get("unverified_blocks", self.unverified_blocks),
            None if documents == NONE else documents,
        )
