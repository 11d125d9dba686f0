"""What `accel inspect` reports."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from accel import formats
from accel.bundle import Bundle
from kvcache.basis import Transform
from kvcache.layer import LayerSpec
from kvcache.store import held_bytes

LENGTHS = (512, 2048, 8000, 32768)


def describe(bundle: Bundle) -> dict[str, Any]:
    """Needs no base model."""
    geometry = bundle.geometry
    specs = formats.packed_specs(
        geometry, bundle.settings, bundle.transforms or [Transform()] * geometry.layers
    )
    lengths = [tokens for tokens in LENGTHS if tokens < 0.9 * geometry.context] + [geometry.context]
    return {
        "folder": str(bundle.folder),
        "format_version": bundle.manifest["format_version"],
        "base": bundle.manifest["base"],
        "settings": asdict(bundle.settings),
        "calibration": bundle.manifest["parts"]["kv"].get("calibration"),
        "layers": _layers_by_kind(specs),
        "file_bytes": sum(path.stat().st_size for path in bundle.folder.iterdir()),
        "transform_bytes": sum(
            tensor.nbytes
            for t in bundle.transforms
            for basis in (t.keys, t.values)
            for tensor in basis.tensors().values()
        ),
        "cache_bytes": [
            {"tokens": n, "bfloat16": geometry.bfloat16_bytes(n), "accel": held_bytes(specs, n)}
            for n in lengths
        ],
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
