"""Builds the key scan for a model, and says from which length it is faster."""

import os
from collections.abc import Sequence
from pathlib import Path

from accel.config.scan import ScanSettings
from accel.errors import AccelError, warn
from accel.probe.model_spec import ModelSpec
from kvcache.calibration.observed import ObservedModel
from kvcache.kernels.gather import has_cupy
from kvcache.sparse.basis import KeyBasis
from kvcache.sparse.index import Scan
from kvcache.sparse.memory import HostMemory
from kvcache.sparse.methods import SCANS

# These models normalise their keys, whose raw channels then rank better than principal axes.
NORMED_KEYS = ("qwen3", "qwen3_moe", "gemma3_text")
# `kMaxScanDim` in csrc/cpu/api.h.
MAX_HEAD_DIM = 256
# Fitted to the break-even lengths in docs/results.md. A scan's fixed cost equals a dense read of
# FIXED_BYTES, and a fetched row costs ROWS_PER_FETCH dense rows. Quantized pages are faster to read
# densely and slower to fetch from, so they break even LATER_ON_PAGES times later.
FIXED_BYTES, ROWS_PER_FETCH, LATER_ON_PAGES = 16 << 20, 4, 18


def unsupported_reason(model_spec: ModelSpec) -> str | None:
    """Why no scan can serve this model, if none can."""
    try:
        layer = model_spec.full_attention("scan")
    except AccelError as error:
        return str(error)
    obstacles = {
        "a latent (MLA)": layer.is_latent,
        "learned sinks": layer.has_sinks,
        "a soft cap": layer.softcap,
        "K and V of different sizes": layer.head_dim != layer.value_dim,
        f"heads of more than {MAX_HEAD_DIM} channels": layer.head_dim > MAX_HEAD_DIM,
        "layers that share K and V": any(x.sharers for x in model_spec.layers if not x.window),
    }
    return next((f"scan does not go with {name}" for name, has in obstacles.items() if has), None)


def check(settings: ScanSettings, model_spec: ModelSpec) -> None:
    """Refuses what cannot work, before the model is loaded."""
    if reason := unsupported_reason(model_spec):
        raise AccelError(reason)
    dim = model_spec.full_attention("scan").head_dim
    most = SCANS[settings.scan].max_bits(dim)
    if settings.scan_bits > most:
        raise AccelError(
            f"scan_bits={settings.scan_bits} is more than the {most:g} bits that a key of "
            f"{dim} channels has"
        )
    if (folder := settings.scan_dir) and not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise AccelError(f"scan_dir must be a writable folder, and {folder} is not")


def start_length(settings: ScanSettings, model_spec: ModelSpec, is_offloaded: bool) -> int:
    layer = model_spec.full_attention("scan")
    fixed = FIXED_BYTES // (layer.kv_heads * layer.head_dim * 8)
    fetches = ROWS_PER_FETCH * settings.scan_keys * layer.query_heads // layer.kv_heads
    return settings.scan_from or (fixed + fetches) * (1 if is_offloaded else LATER_ON_PAGES)


def can_start(settings: ScanSettings, model_spec: ModelSpec, is_offloaded: bool) -> bool:
    """Whether the scan starts within the model's context. Warns if it does not."""
    if (start := start_length(settings, model_spec, is_offloaded)) > model_spec.context:
        warn(
            f"the scan would start at {start:,} tokens, past this model's context, so attention "
            "stays dense; scan_from starts it before it pays"
        )
    return start <= model_spec.context


def build(
    settings: ScanSettings,
    model_spec: ModelSpec,
    model: ObservedModel,
    bases: Sequence[KeyBasis],
    is_offloaded: bool,
) -> Scan:
    """`is_offloaded` says whether K and V move to host memory instead of staying in pages."""
    start, folder = start_length(settings, model_spec, is_offloaded), settings.scan_dir
    device = model.device
    is_pinned = device.type == "cuda" and not folder and has_cupy()
    if device.type != "cpu" and not is_pinned:
        cause = "for scan_dir" if folder else "without CuPy"
        warn(f"the CPU scans and fetches, which is slower, {cause}")
    return Scan(
        SCANS[settings.scan],
        settings.scan_bits,
        settings.scan_keys,
        start,
        model_spec.context,
        [layer.rope for layer in model.layers],
        uses_pca(model_spec),
        HostMemory(Path(folder) if folder else None, is_pinned),
        [basis.to(device) for basis in bases],
    )


def uses_pca(model_spec: ModelSpec) -> bool:
    return model_spec.model_type not in NORMED_KEYS
