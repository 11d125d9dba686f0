"""The key scan's settings, and the calibrated basis in which it ranks keys."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Self

from accel.compression.stage import Part, Report, Stage, listed
from accel.config.scan import ScanSettings, StoredScanOptions
from accel.config.schema import NONE, validate

if TYPE_CHECKING:
    import torch

    from accel.compression.job import Job
    from accel.io.bundle import Bundle
    from kvcache.sparse.basis import KeyBasis

StageOptions = StoredScanOptions


@dataclass(frozen=True)
class ScanPart(Part):
    """Without calibrated `bases`, a basis is fitted for each sequence."""

    name, file_prefix = "scan", ""

    settings: ScanSettings
    bases: Sequence[KeyBasis] = ()
    calibration: dict[str, Any] | None = None

    @classmethod
    def read(cls, entry: dict[str, Any], bundle: Bundle) -> Self:
        from kvcache.sparse import basis

        # A bundle must not choose where on the user's disk anything is written.
        stored = {name: value for name, value in entry["settings"].items() if name != "scan_dir"}
        if not (settings := ScanSettings.resolve(validate(StoredScanOptions, stored))):
            raise ValueError("its scan has no name")
        if "sha256" not in entry:
            return cls(settings)
        tensors, spec = bundle.tensors(cls.file(), entry["sha256"]), bundle.model_spec
        layer = spec.full_attention("scan")
        bases = basis.from_tensors(tensors, len(spec.layers), layer.kv_heads, layer.head_dim)
        return cls(settings, bases, entry.get("calibration"))

    @classmethod
    def find(cls, settings: ScanSettings, bundle: Bundle | None) -> Self:
        """The part to run a model with."""
        stored = cls.of(bundle)
        return cls(settings, stored.bases, stored.calibration) if stored else cls(settings)

    def entry(self) -> dict[str, Any]:
        settings = asdict(self.settings) | {"scan_dir": None}
        return {"settings": settings, "calibration": self.calibration}

    def tensors(self) -> dict[str, torch.Tensor]:
        from kvcache.sparse import basis

        return basis.to_tensors(self.bases)

    @staticmethod
    def report(described: dict[str, Any]) -> Report:
        if scan := described["scan"]:
            yield "Scan", listed({name: value for name, value in scan["settings"].items() if value})
            yield "Scan's calibration", listed(scan.get("calibration"))


class ScanStage(Stage):
    part, uses_data = ScanPart, True

    def __init__(self, options: StageOptions) -> None:
        self.label = str(options.get("scan"))

    @staticmethod
    def is_asked(options: StageOptions) -> bool:
        return options.get("scan", NONE) != NONE

    def run(self, job: Job) -> ScanPart:
        from accel.runtime.scanning import uses_pca
        from kvcache.calibration.fit import moments
        from kvcache.sparse.basis import KeyBasis

        assert job.settings.scan
        text, spec = job.calibration_text, job.checkpoint.model_spec
        layers = moments(job.host, text, job.progress)
        # A sliding layer's basis is never used, but must have the others' shape.
        full = layers[spec.windows.index(None)].keys
        keys = [x.keys if x.keys.mean.shape == full.mean.shape else full for x in layers]
        bases = [KeyBasis.of(moment, uses_pca(spec)) for moment in keys]
        return ScanPart(
            job.settings.scan, bases, job.manifest_entry(text) | {"positions": spec.context}
        )
