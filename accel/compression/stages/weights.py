"""A packed head and packed layers, which make the bundle a whole checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field

from accel.compression.stage import Part, Report, Stage, Table, listed
from accel.config.schema import Choice, options_of
from accel.config.weights import WEIGHT_BITS, WeightSettings, WidthOptions
from accel.errors import AccelError
from accel.utils.units import size
from quant.methods import HEAD_FORMATS, INTEGER_FORMATS, WEIGHT_FORMATS
from quant.methods.low_rank import LOW_RANK_METHODS

if TYPE_CHECKING:
    from accel.compression.job import Job
    from accel.io.bundle import Bundle

MOST_MINUTES = 100_000
_DISTILLED = "{trained} trained in {minutes} minutes, on {tokens:,} tokens"
_UNDISTILLED = "tried for {minutes} minutes, and nothing was kept"
_FACTORS = (
    "{matrices} matrices at ranks {least_rank} to {most_rank}, {parameters_saved:,} weights fewer"
)


class StageOptions(WidthOptions, total=False):
    """Packed weights."""

    head: Annotated[str | None, Choice(HEAD_FORMATS)]
    """Pack the output head. archead is the best, and the others are for comparison."""
    weights: Annotated[str | None, Choice(WEIGHT_FORMATS)]
    """Pack all weights, in this format. int4 suits most uses, and rrq holds several widths."""
    layer_bits: Annotated[float | None, Field(ge=3, le=9)]
    """The mean bits of integer weights in the layers, with their scales. The most sensitive
    matrices get a wider format. The default is 4.5 for int4, and 3.35 for int3."""
    max_weight_bits: Annotated[int | None, Choice(WEIGHT_BITS)]
    """The most bits of RRQ weights that are written (default 8). Fewer make each width better."""
    weight_rotation: Annotated[str | None, Choice(["hadamard", "none"])]
    """Rotate the inputs of integer weights, which lowers the KL by a third but rules out an
    export. The default is hadamard for int3, and else none."""
    calibration_tokens: Annotated[int | None, Field(ge=0, le=1 << 22)]
    """The tokens that weights are calibrated on. The default follows the model's width, up to
    32,768. With 0, weights are rounded to the nearest value."""
    low_rank: Annotated[float | None, Field(gt=0, lt=1)]
    """Store the layers' matrices as two thin factors, and keep this share of their parameters.
    For its size, it loses far more than fewer bits do."""
    low_rank_method: Annotated[str | None, Choice(LOW_RANK_METHODS)]
    """How the factors are found. whitened, the default, has the lower KL."""
    embedding: Annotated[str | None, Choice(["dense", "packed"])]
    """The table that is tied to a packed head. If dense (the default), it makes the likeliest
    logits exact. If packed, lookups read the head, which saves the table's memory."""
    distill_minutes: Annotated[float | None, Field(gt=0, le=MOST_MINUTES)]
    """Then train the packed layers to predict as the source does (QAD), for so many minutes. The
    result is kept only if it is better on held-out text."""
    distill_mode: Annotated[str | None, Choice(["scales", "weights"])]
    """What distillation trains. weights, the default where memory allows, includes the scales."""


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
            return {
                "weight_bits": bits,
                "bytes": sum(sizes.values()) - unread,
                "kl": kl,
                "activation_bits": packing.resolved(WeightSettings(bits)).chosen_activation_bits,
            }

        head = packing.modules[packing.head_name]
        measured = {
            "head_bytes": sum(
                n for name, n in sizes.items() if name.startswith(f"{packing.head_name}.weight")
            ),
            "head_bfloat16_bytes": 2 * head.outputs * head.inputs,
            "widths": [read_at(bits) for bits in packing.widths or [None]],
        }
        return {"packed": entry | measured | {"factors": packing.factor_counts()}}

    @staticmethod
    def report(described: dict[str, Any]) -> Report:
        from accel.io.packing_config import RUINOUS_KL

        if not (packed := described["packed"]):
            return
        share = packed["head_bytes"] / packed["head_bfloat16_bytes"]
        yield "Packed", listed(packed["settings"])
        yield "Head", f"{size(packed['head_bytes'])}, {share:.1%} of bfloat16"
        if factors := packed["factors"]:
            yield "Low rank", _FACTORS.format(**factors)
        yield "Calibration", listed(packed.get("calibration"))
        if distillation := packed.get("distillation"):
            yield "Distillation", _distilled(distillation)
        rows = [
            (
                row["weight_bits"] or "",
                size(row["bytes"]),
                f"{row['bytes'] / max(1, packed['source_bytes']):.0%}",
                f"{row['kl']}" + ", ruined" * ((row["kl"] or 0) >= RUINOUS_KL),
                row["activation_bits"],
            )
            for row in packed["widths"]
        ]
        kl_heading = f"Probe's KL to {packed.get('kl_against')}"
        yield Table(("Bits", "All weights", "Of the source's", kl_heading, "Activation bits"), rows)


def _distilled(record: Any) -> str:
    from accel.io.json_files import reporting_damage

    with reporting_damage("the manifest's record of distillation"):
        scores = (
            f"{kl['before']:.4g} to {kl['after']:.4g}" + f" at {setting} bits" * (setting != "all")
            for setting, kl in dict(record["held_out_kl"]).items()
        )
        summary = (_DISTILLED if record["tokens"] else _UNDISTILLED).format(**record)
        return "; held-out KL from ".join(filter(None, [summary, ", ".join(scores)]))


class WeightsStage(Stage):
    """Packs from the checkpoint's files. Only a head alone needs the model in memory."""

    part = WeightsPart

    def __init__(self, options: StageOptions) -> None:
        names = options_of(StageOptions)
        self._chosen: dict[str, Any] = {k: v for k, v in options.items() if k in names}
        head, weights = options.get("head"), options.get("weights")
        kind = WEIGHT_FORMATS[weights] if weights else None
        low_rank = options.get("low_rank")
        is_calibrated = bool(low_rank or (kind and kind.is_calibrated))
        if options.get("low_rank_method") and not low_rank:
            raise AccelError("low_rank_method applies to low-rank weights; choose low_rank")
        if low_rank and options.get("calibration_tokens") == 0:
            raise AccelError("low_rank needs calibration_tokens")
        if "distill_mode" in options and "distill_minutes" not in options:
            raise AccelError("distill_mode applies to distillation; choose distill_minutes")
        if "distill_minutes" in options and not (weights or low_rank):
            raise AccelError("distill_minutes trains packed layers; choose weights or low_rank")
        if options.get("embedding") and not head:
            raise AccelError("embedding applies to a packed head; choose one with head")
        for name in self._chosen.keys() & {"weight_bits", "max_weight_bits"}:
            if not (kind and kind.widths):
                raise AccelError(f"{name} applies to packed weights of the nested format, rrq")
        if (options.get("weight_bits") or 0) > (options.get("max_weight_bits") or WEIGHT_BITS[-1]):
            raise AccelError("weight_bits is above max_weight_bits")
        if options.get("weight_rotation") == "hadamard" and not (kind and kind.can_rotate):
            raise AccelError("weight_rotation applies to integer weights, such as int4")
        if "layer_bits" in options and (weights not in INTEGER_FORMATS or low_rank):
            raise AccelError("layer_bits applies to integer weights without low_rank")
        if "layer_bits" in options and options.get("calibration_tokens") == 0:
            raise AccelError("layer_bits needs calibration_tokens")
        if "calibration_tokens" in options and not is_calibrated:
            raise AccelError("calibration_tokens applies to calibrated weights; choose weights")
        needs_text = bool(head and HEAD_FORMATS[head].is_calibrated)
        if options.get("calibration_tokens") == 0:
            if needs_text or options.get("weight_rotation") == "hadamard":
                raise AccelError(f"{head if needs_text else 'a rotation'} needs calibration_tokens")
            is_calibrated = False
        self.label = "plain rounding" if "calibration_tokens" in options else str(weights or head)
        self._is_calibrated = is_calibrated or needs_text
        self.uses_data = self._is_calibrated or "distill_minutes" in options
        self.uses_ranks = "distill_minutes" in options

    @staticmethod
    def is_asked(options: StageOptions) -> bool:
        return not options.keys().isdisjoint({"head", "weights", "low_rank", "distill_minutes"})

    def check(self, job: Job) -> None:
        from accel.compression.weights.distillation.packing import DistilledPacking
        from accel.compression.weights.packing import HeadPacking, LayerPacking, Packing
        from accel.compression.weights.recipe import Recipe

        # A calibration does not depend on these, so a run with others resumes from it.
        chosen = dict(self._chosen)
        minutes, mode = chosen.pop("distill_minutes", None), chosen.pop("distill_mode", None)
        recipe = Recipe(**chosen)
        kind = LayerPacking if recipe.weights or recipe.low_rank else HeadPacking
        self._packing: Packing = (
            DistilledPacking(job, recipe, minutes, mode) if minutes else kind(job, recipe)
        )

    def assist(self, job: Job) -> None:
        self._packing.assist()

    def run(self, job: Job) -> WeightsPart:
        text = self._packing.prepare(self._is_calibrated)
        record = {
            "settings": self._chosen,
            "calibration": job.manifest_entry(text) if text else None,
        }
        return WeightsPart(record, self._packing.write)
