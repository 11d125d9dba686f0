"""Settles the key scan for a model, in either host."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from accel.errors import AccelError, warn
from accel.geometry import Geometry
from accel.options import EvictSettings, ScanSettings
from kvcache import planes
from kvcache.kernels.gather import has_cupy
from kvcache.scan.basis import KeyBasis
from kvcache.scan.index import Scan
from kvcache.scan.memory import HostMemory

# With a norm on their heads, these models' own channels serve better than principal ones.
NORMED_KEYS = ("qwen3", "qwen3_moe", "gemma3_text")
# Fitted to the break-even lengths in docs/results.md. The fixed cost is that of reading so many
# bytes densely, and a chosen row costs as much as so many dense ones. Pages are read faster, and
# fetched from more slowly.
FIXED_BYTES, ROWS_PER_FETCH, LATER_ON_PAGES = 16 << 20, 4, 18


def check(settings: ScanSettings, geometry: Geometry, eviction: EvictSettings | None) -> None:
    """Refuses what cannot work, before the model is loaded."""
    most = geometry.head_dim * (planes.PLANES + planes.SCALE_BITS)
    if settings.scan_bits > most:
        raise AccelError(
            f"scan_bits={settings.scan_bits} is more than the {most:g} bits that a key of "
            f"{geometry.head_dim} channels has"
        )
    if None not in geometry.windows:
        raise AccelError("scan applies to full attention, and every layer has a sliding window")
    if eviction:
        raise AccelError("scan and evict do not go together; turn one off with 'none'")
    if settings.scan_dir and not (
        os.path.isdir(settings.scan_dir) and os.access(settings.scan_dir, os.W_OK)
    ):
        raise AccelError(f"scan_dir must be a writable folder, and {settings.scan_dir} is not")


def start_of(settings: ScanSettings, geometry: Geometry, is_hosted: bool) -> int:
    fixed = FIXED_BYTES // (geometry.kv_heads * geometry.head_dim * 8)
    fetches = ROWS_PER_FETCH * settings.scan_keys * geometry.query_heads // geometry.kv_heads
    return settings.scan_from or (fixed + fetches) * (1 if is_hosted else LATER_ON_PAGES)


def can_start(settings: ScanSettings, geometry: Geometry, is_hosted: bool) -> bool:
    """It warns if not."""
    if (start := start_of(settings, geometry, is_hosted)) > geometry.context:
        warn(
            f"the scan would start at {start:,} tokens, past this model's context, so attention "
            "stays dense; scan_from starts it before it pays"
        )
    return start <= geometry.context


def build(
    settings: ScanSettings,
    geometry: Geometry,
    frequencies: Sequence[torch.Tensor | None],
    bases: Sequence[KeyBasis],
    device: torch.device,
    is_hosted: bool,
) -> Scan:
    """`is_hosted` says whether the rows go to host memory, and do not stay in pages."""
    start, folder = start_of(settings, geometry, is_hosted), settings.scan_dir
    is_pinned = device.type == "cuda" and not folder and has_cupy()
    if device.type != "cpu" and not is_pinned:
        cause = "for scan_dir" if folder else "without CuPy"
        warn(f"the CPU scans and fetches, which is slower, {cause}")
    memory = HostMemory(Path(folder) if folder else None, is_pinned)
    sizes = (settings.scan_bits, settings.scan_keys, start, geometry.context)
    return Scan(*sizes, frequencies, rotates(geometry), memory, [b.to(device) for b in bases])


def rotates(geometry: Geometry) -> bool:
    return geometry.model_type not in NORMED_KEYS


def tensors_of(bases: Sequence[KeyBasis]) -> dict[str, torch.Tensor]:
    return {
        name: torch.stack([own.tensors()[name].cpu() for own in bases])
        for name in bases[0].tensors()
    }


def bases_from(tensors: Mapping[str, torch.Tensor], geometry: Geometry) -> list[KeyBasis]:
    shape = (geometry.layers, geometry.kv_heads, geometry.head_dim)
    for name, tensor in tensors.items():
        wanted = (*shape, shape[2]) if name == "axes" else shape
        if tensor.shape != wanted or not tensor.isfinite().all():
            raise ValueError(f"the scan's {name} does not fit the geometry, or is not finite")
    return [KeyBasis(**{k: x[n].float() for k, x in tensors.items()}) for n in range(shape[0])]
