"""The KV cache's format, and the transforms that are calibrated for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from accel.compression.stage import Part, Report, Stage, Table, listed
from accel.config.kv import BALANCED, EXACT, OSCAR, KVOptions, KVSettings
from accel.config.schema import FOLDER, Location, validate
from accel.errors import AccelError
from accel.utils.units import as_ranges, size

if TYPE_CHECKING:
    import torch

    from accel.compression.job import Job
    from accel.io.bundle import Bundle
    from kvcache.layer import LayerSpec
    from kvcache.quantization.basis import Transform

# The lengths at which `inspect` shows a cache's size.
LENGTHS = (512, 2048, 8000, 32768)


class StageOptions(KVOptions, total=False):
    """KV cache."""

    rotations: Annotated[Location | None, FOLDER]
    """A folder with OSCAR's two rotation files, to import in place of calibrating."""


@dataclass(frozen=True)
class KVPart(Part):
    """Without calibration it has no `transforms`, and a probe finds the means at each load.

    Attributes:
        probe: the probe's token ids, for a saved model that may have no tokenizer.
    """

    name, file_prefix = "kv", ""

    settings: KVSettings
    transforms: Sequence[Transform] = ()
    calibration: dict[str, Any] | None = None
    probe: list[int] | None = None

    @classmethod
    def read(cls, entry: dict[str, Any], bundle: Bundle) -> Self:
        from kvcache.quantization import basis

        settings = KVSettings.resolve(validate(KVOptions, entry["settings"]))
        spec, transforms = bundle.model_spec, []
        if settings.is_calibrated:
            tensors = bundle.tensors(cls.file(), entry["sha256"])
            shapes = [
                (x.kv_heads, x.head_dim, None if x.is_latent else x.value_dim) for x in spec.layers
            ]
            transforms = basis.from_tensors(tensors, shapes)
        probe = [int(token) for token in entry.get("probe", ())] or None
        return cls(settings, transforms, entry.get("calibration"), probe)

    @classmethod
    def find(cls, settings: KVSettings, bundle: Bundle | None, model_name: str) -> Self:
        """The part to run a model with. A calibrated transform must be in the bundle."""
        stored = cls.of(bundle)
        if not settings.is_calibrated:
            return cls(settings, probe=stored.probe if stored else None)
        if not stored or stored.settings.kv_transform != settings.kv_transform:
            raise AccelError(
                f"the {settings.kv_transform} transform needs calibration; make a bundle with: "
                f"accel compress {model_name} -o DIR --kv {settings.kv} "
                f"--kv-transform {settings.kv_transform}"
            )
        return cls(settings, stored.transforms, stored.calibration)

    def entry(self) -> dict[str, Any]:
        probe = {"probe": self.probe} if self.probe else {}
        return {"settings": asdict(self.settings), "calibration": self.calibration, **probe}

    def tensors(self) -> dict[str, torch.Tensor]:
        from kvcache.quantization import basis

        return basis.to_tensors(self.transforms) if self.transforms else {}

    @classmethod
    def describe(cls, bundle: Bundle) -> dict[str, Any]:
        from accel.runtime.kv_specs import packed_specs
        from kvcache.quantization.basis import Transform
        from kvcache.store import held_bytes

        part, spec = cls.of(bundle) or cls(KVSettings()), bundle.model_spec
        transforms = part.transforms or [Transform()] * len(spec.layers)
        is_moved = not {"evict", "scan"}.isdisjoint(bundle.manifest["parts"])
        specs = (
            []
            if part.settings.is_exact
            else packed_specs(spec, part.settings, transforms, is_moved)
        )
        lengths = [*(n for n in LENGTHS if n < 0.9 * spec.context), spec.context] if specs else []
        return {
            "settings": asdict(part.settings),
            "calibration": part.calibration,
            "layers": _layers_by_kind(specs),
            "transform_bytes": sum(x.nbytes for k, x in part.tensors().items() if "." in k),
            "cache_bytes": [
                {
                    "tokens": n,
                    "bfloat16": spec.bfloat16_bytes(n),
                    "accel": held_bytes(specs, n) + spec.state_bytes,
                }
                for n in lengths
            ],
        }

    @staticmethod
    def report(described: dict[str, Any]) -> Report:
        if not described["layers"]:
            return
        yield "Cache", listed(described["settings"])
        yield "Calibration", listed(described["calibration"])
        for kind, layers in described["layers"].items():
            yield "Layers", f"{kind}: {layers}"
        yield "Transforms", f"{size(described['transform_bytes'])}, shared by all sequences"
        heading = "This cache, before eviction" if described["eviction"] else "This cache"
        sizes = (row.values() for row in described["cache_bytes"])
        rows = [
            (f"{n:,}", size(full), size(ours), f"{full / ours:.2f}×") for n, full, ours in sizes
        ]
        yield Table(("Tokens", "bfloat16 cache", heading, "Saving"), rows)


def default_transform(options: StageOptions) -> str:
    return OSCAR if options.get("rotations") else BALANCED


class KVStage(Stage):
    part = KVPart

    def __init__(self, options: StageOptions) -> None:
        settings = KVSettings.resolve(options, transform=default_transform(options))
        self._rotations = options.get("rotations")
        if self._rotations and settings.kv_transform != OSCAR:
            raise AccelError(f"rotations are OSCAR's, and do not go with {settings}")
        self.label = "importing rotations" if self._rotations else str(settings)
        self.uses_data = settings.is_calibrated and not self._rotations

    @staticmethod
    def is_asked(options: StageOptions) -> bool:
        return options.get("kv", EXACT) != EXACT

    def check(self, job: Job) -> None:
        from accel.io.rotations import read_rotations

        if self._rotations:
            folder = Path(self._rotations).expanduser()
            self._imported = read_rotations(folder, job.checkpoint.model_spec)

    def run(self, job: Job) -> KVPart:
        from kvcache.calibration import fit

        settings = job.settings.kv
        if not settings.is_calibrated:
            return KVPart(settings)
        if self._rotations:
            bases, files = self._imported
            ids = job.host.probe_ids(job.checkpoint.tokenizer)
            record = {"source": f"imported from {' and '.join(files)}"}
            return KVPart(settings, fit.with_sensitivity(job.host, bases, ids), record)
        text, is_oscar = job.calibration_text, settings.kv_transform == OSCAR
        transforms = (fit.fit_oscar if is_oscar else fit.fit_balanced)(job.host, text, job.progress)
        positions = max(map(len, text)) if is_oscar else job.host.context
        return KVPart(settings, transforms, job.manifest_entry(text) | {"positions": positions})


def _layers_by_kind(specs: Sequence[LayerSpec]) -> dict[str, str]:
    kinds: dict[str, list[int]] = {}
    for index, spec in enumerate(specs):
        window = (
            f", {'chunks of' if spec.is_chunked else 'last'} {spec.window} tokens"
            if spec.window
            else ""
        )
        rows = "latent" if spec.is_latent else f"keys, {spec.format.values.bits}-bit values"
        kind = f"{spec.format.keys.bits}-bit {rows}{window}"
        kinds.setdefault(kind, []).append(index)
    return {kind: as_ranges(layers) for kind, layers in kinds.items()}
