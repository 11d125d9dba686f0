"""What `accel inspect` reports."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import typer

from accel.cli import terminal
from accel.errors import AccelError
from accel.eviction.choice import rule_of
from accel.io.bundle import Bundle
from accel.io.checkpoint import Checkpoint
from accel.io.packing_config import HEAD, RUINOUS_KL
from accel.io.shards import Shards
from accel.options import EXACT, WEIGHT_BITS
from accel.runtime import kv_specs
from accel.runtime.packed_weights import PLANES
from kvcache.layer import LayerSpec
from kvcache.quantization.basis import Transform
from kvcache.store import held_bytes

LENGTHS = (512, 2048, 8000, 32768)


def describe(bundle: Bundle) -> dict[str, Any]:
    """Needs no base model."""
    model_spec = bundle.model_spec
    transforms = bundle.transforms or [Transform()] * model_spec.layers
    is_exact = bundle.settings.kv == EXACT
    specs = [] if is_exact else kv_specs.packed_specs(model_spec, bundle.settings, transforms)
    lengths = [tokens for tokens in LENGTHS if tokens < 0.9 * model_spec.context] + [
        model_spec.context
    ]
    return {
        "folder": str(bundle.folder),
        "format_version": bundle.manifest["format_version"],
        "base": bundle.manifest["base"],
        "settings": asdict(bundle.settings),
        "calibration": bundle.manifest["parts"].get("kv", {}).get("calibration"),
        "layers": _layers_by_kind(specs),
        "file_bytes": sum(path.stat().st_size for path in bundle.folder.iterdir()),
        "transform_bytes": sum(
            tensor.nbytes
            for t in bundle.transforms
            for basis in (t.keys, t.values)
            for tensor in basis.tensors().values()
        ),
        "cache_bytes": [
            {"tokens": n, "bfloat16": model_spec.bfloat16_bytes(n), "accel": held_bytes(specs, n)}
            for n in lengths
            if specs
        ],
        "packed": _packed(bundle) if bundle.is_whole else None,
        "eviction": _eviction(bundle),
        "scan": bundle.manifest["parts"].get("scan"),
        "draft": bundle.draft,
    }


def _eviction(bundle: Bundle) -> dict[str, Any] | None:
    if not bundle.eviction:
        return None
    weights, rule = bundle.scorer.weights if bundle.scorer else {}, rule_of(bundle.eviction)
    return {
        "settings": {k: v for k, v in asdict(bundle.eviction).items() if v is not None},
        "training": bundle.manifest["parts"]["evict"].get("training"),
        "scorer_bytes": sum(weight.nbytes for weight in weights.values()),
        "tokens_held": {
            n: min(n, rule.held_at(n)) for n in LENGTHS if n <= bundle.model_spec.context
        },
    }


def _packed(bundle: Bundle) -> dict[str, Any]:
    checkpoint, part = Checkpoint.find(bundle.folder), bundle.manifest["parts"]["packed"]
    is_sound = isinstance(part, dict) and isinstance(part.get("settings"), dict)
    if not checkpoint.packing or not is_sound or type(part.get("source_bytes")) is not int:
        raise AccelError(f"the bundle {bundle.folder} is damaged: its packed part is incomplete")
    packing, shards = checkpoint.packing, Shards(checkpoint.weight_files())
    sizes = {name: shards.view(name).nbytes for name in shards.shapes}
    layers = [
        name for name, entry in packing.modules.items() if entry.method == "rrq" and not entry.bits
    ]

    def read_at(bits: int | None) -> dict[str, Any]:
        unread = (f"{name}.{plane}" for name in layers for plane in PLANES[(bits or 8) // 2 :])
        held = sum(sizes.values()) - sum(sizes.get(name, 0) for name in unread)
        return {"weight_bits": bits, "bytes": held, "kl": packing.kl.get(str(bits or "all"))}

    head = packing.modules[HEAD]
    return part | {
        "head_bytes": sum(
            size for name, size in sizes.items() if name.startswith(f"{HEAD}.weight")
        ),
        "head_bfloat16_bytes": 2 * head.outputs * head.inputs,
        "widths": [read_at(bits) for bits in (WEIGHT_BITS if packing.weight_bits else [None])],
    }


def _layers_by_kind(specs: Sequence[LayerSpec]) -> dict[str, str]:
    kinds: dict[str, list[int]] = {}
    for index, spec in enumerate(specs):
        window = f", last {spec.window} tokens" if spec.window else ""
        kind = f"{spec.format.keys.bits}-bit keys, {spec.format.values.bits}-bit values{window}"
        kinds.setdefault(kind, []).append(index)
    return {kind: _as_ranges(layers) for kind, layers in kinds.items()}


def _as_ranges(numbers: list[int]) -> str:
    runs = (
        [n for _, n in run]
        for _, run in itertools.groupby(enumerate(numbers), lambda p: p[1] - p[0])
    )
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def print_bundle(bundle: dict[str, Any]) -> None:
    """Takes what `describe` returns."""
    base, packed, size = bundle["base"], bundle["packed"], terminal.size
    revision = f" at {base['revision'][:12]}" if base.get("revision") else ""
    facts = [
        (
            "Bundle",
            f"{bundle['folder']} (format {bundle['format_version']}, {size(bundle['file_bytes'])})",
        ),
        ("Base model", base["id"] + revision),
    ]
    if bundle["layers"]:
        facts += [
            ("Cache", _listed(bundle["settings"])),
            ("Calibration", _listed(bundle["calibration"])),
            *(("Layers", f"{kind}: {layers}") for kind, layers in bundle["layers"].items()),
            ("Transforms", f"{size(bundle['transform_bytes'])}, shared by all sequences"),
        ]
    if packed:
        share = packed["head_bytes"] / packed["head_bfloat16_bytes"]
        facts += [
            ("Packed", _listed(packed["settings"])),
            ("Head", f"{size(packed['head_bytes'])}, {share:.1%} of bfloat16"),
            ("Head's calibration", _listed(packed.get("calibration"))),
        ]
    if eviction := bundle["eviction"]:
        held = (f"{kept:,} of {seen:,}" for seen, kept in eviction["tokens_held"].items())
        facts += [
            ("Eviction", _listed(eviction["settings"])),
            ("Scorer", f"{size(eviction['scorer_bytes'])}, shared by all sequences"),
            ("Scorer's training", _listed(eviction["training"])),
            ("Tokens in a head", f"about {'; '.join(held)}"),
        ]
    if scan := bundle["scan"]:
        facts += [
            ("Scan", _listed({k: v for k, v in scan["settings"].items() if v})),
            ("Scan's calibration", _listed(scan.get("calibration"))),
        ]
    terminal.print_rows(facts + [("Draft", bundle["draft"])] * bool(bundle["draft"]))
    if packed:
        typer.echo()
        widths = [
            (
                row["weight_bits"] or "",
                size(row["bytes"]),
                f"{row['bytes'] / max(1, packed['source_bytes']):.0%}",
                f"{row['kl']}" + ", ruined" * ((row["kl"] or 0) >= RUINOUS_KL),
            )
            for row in packed["widths"]
        ]
        probe = f"Probe's KL to {packed.get('kl_against')}"
        terminal.print_rows(widths, "Bits", "All weights", "Of the source's", probe)
    if bundle["cache_bytes"]:
        typer.echo()
        rows = [
            (
                f"{row['tokens']:,}",
                size(row["bfloat16"]),
                size(row["accel"]),
                f"{row['bfloat16'] / row['accel']:.2f}×",
            )
            for row in bundle["cache_bytes"]
        ]
        own = "This cache, before eviction" if eviction else "This cache"
        terminal.print_rows(rows, "Tokens", "bfloat16 cache", own, "Saving")


def _listed(fields: Any) -> str:
    if not isinstance(fields, dict):
        return "none needed"
    return ", ".join(f"{key} {value}" for key, value in fields.items() if "sha" not in key)
