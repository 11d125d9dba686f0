"""A packed head and packed layers, which make the bundle a whole checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from accel.compression.stage import Part, Report, Stage, Table, listed
from accel.config.schema import Choice, options_of
from accel.config.weights import WidthOptions
from accel.errors import AccelError
from accel.utils.units import size
from quant.methods import HEAD_FORMATS, WEIGHT_FORMATS

if TYPE_CHECKING:
    from accel.compression.job import Job
    from accel.io.bundle import Bundle


class StageOptions(WidthOptions, total=False):
    """Packed weights."""

    head: Annotated[str | None, Choice(HEAD_FORMATS)]
    """Pack the output head. archead is the best, and the others are for comparison."""
    weights: Annotated[str | None, Choice(WEIGHT_FORMATS)]
    """Pack all weights, in this format."""
    embedding: Annotated[str | None, Choice(["dense", "packed"])]
    """The table that is tied to a packed head. If dense (the default), it makes the likeliest
    logits exact. If packed, lookups read the head, which saves the table's memory."""


@dataclass(frozen=True)
class WeightsPart(Part):
    """`write_files` writes the checkpoint, and returns more fields for the manifest's `record`."""

    name = "packed"

    record: dict[str, Any]
    write_files: Callable[[Path], dict[str, Any]] | None = None

    @classmethod
    def read(cls, entry: dict[str, Any], bundle: Bundle) -> Self:
        return cls(entry)

    def write(self, folder: Path) -> dict[str, Any]:
        assert self.write_files
        return self.record | self.write_files(folder)

    @classmethod
    def describe(cls, bundle: Bundle) -> dict[str, Any]:
        from accel.io.checkpoint import Checkpoint
        from accel.io.shards import Shards

        if not (part := cls.of(bundle)):
            return {"packed": None}
        checkpoint, entry = Checkpoint.find(bundle.folder), part.record
        is_sound = isinstance(entry, dict) and isinstance(entry.get("settings"), dict)
        if not checkpoint.packing or not is_sound or type(entry.get("source_bytes")) is not int:
            raise AccelError(
                f"the bundle {bundle.folder} is damaged: its packed part is incomplete"
            )
        packing, shards = checkpoint.packing, Shards(checkpoint.weight_files())
        sizes = {name: shards.view(name).nbytes for name in shards.shapes}
        layers = WEIGHT_FORMATS[packing.weights]() if packing.weights else None
        nested = [name for name, matrix in packing.modules.items() if matrix.is_nested]

        def read_at(bits: int | None) -> dict[str, Any]:
            skipped = layers.unread(bits) if layers and bits else ()
            unread = sum(sizes.get(f"{name}.{suffix}", 0) for name in nested for suffix in skipped)
            kl = packing.kl.get(str(bits or "all"))
            return {"weight_bits": bits, "bytes": sum(sizes.values()) - unread, "kl": kl}

        head = packing.modules[packing.head_name]
        measured = {
            "head_bytes": sum(
                n for name, n in sizes.items() if name.startswith(f"{packing.head_name}.weight")
            ),
            "head_bfloat16_bytes": 2 * head.outputs * head.inputs,
            "widths": [read_at(bits) for bits in (layers and layers.widths) or [None]],
        }
        return {"packed": entry | measured}

    @staticmethod
    def report(described: dict[str, Any]) -> Report:
        from accel.io.packing_config import RUINOUS_KL

        if not (packed := described["packed"]):
            return
        share = packed["head_bytes"] / packed["head_bfloat16_bytes"]
        yield "Packed", listed(packed["settings"])
        yield "Head", f"{size(packed['head_bytes'])}, {share:.1%} of bfloat16"
        yield "Head's calibration", listed(packed.get("calibration"))
        rows = [
            (
                row["weight_bits"] or "",
                size(row["bytes"]),
                f"{row['bytes'] / max(1, packed['source_bytes']):.0%}",
                f"{row['kl']}" + ", ruined" * ((row["kl"] or 0) >= RUINOUS_KL),
            )
            for row in packed["widths"]
        ]
        kl_heading = f"Probe's KL to {packed.get('kl_against')}"
        yield Table(("Bits", "All weights", "Of the source's", kl_heading), rows)


class WeightsStage(Stage):
    """Packs from the checkpoint's files while the bundle is written, with no model in memory."""

    part = WeightsPart

    def __init__(self, options: StageOptions) -> None:
        names = options_of(StageOptions)
        self._chosen: dict[str, Any] = {k: v for k, v in options.items() if k in names}
        self._head, weights = options.get("head"), options.get("weights")
        if options.get("embedding") and not self._head:
            raise AccelError("embedding applies to a packed head; choose one with head")
        if options.get("weight_bits") and not (weights and WEIGHT_FORMATS[weights].widths):
            raise AccelError("weight_bits applies to packed weights; choose them with weights")
        self.label = str(weights or self._head)
        self.uses_data = bool(self._head and HEAD_FORMATS[self._head].is_calibrated)

    @staticmethod
    def is_asked(options: StageOptions) -> bool:
        return "head" in options or "weights" in options

    def check(self, job: Job) -> None:
        from accel.compression.packing import Packing

        self._packing = Packing(job, **self._chosen)

    def run(self, job: Job) -> WeightsPart:
        text = job.calibration_text if self.uses_data else []
        # Nested formats need no source model: their widest width can be the KL's reference.
        if self._head or job.is_loaded or not WEIGHT_FORMATS[self.label].widths:
            self._packing.measure_source(job.host.model, text)
        record = {
            "settings": self._chosen,
            "calibration": job.manifest_entry(text) if text else None,
        }
        return WeightsPart(record, self._packing.write)
