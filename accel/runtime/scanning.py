"""Builds the key scan for a model, and says from which length it is faster."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import torch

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
# Estimates for a GPU, from an H100's data sheet. Other cards have about the same ratio of the two
# bandwidths. A scanning step leaves its CUDA graph, and launches its kernels one by one.
GPU_BYTES_PER_SECOND, PCIE_BYTES_PER_SECOND, EAGER_LAYER_SECONDS = 3e12, 50e9, 5e-4
# Exact rows also move to the host once one sequence takes this share of a GPU's memory.
GPU_MEMORY_SHARE = 0.5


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


def start_length(
    settings: ScanSettings, model_spec: ModelSpec, is_offloaded: bool, device: torch.device
) -> float:
    """Infinite if the scan never pays."""
    if settings.scan_from:
        return settings.scan_from
    if device.type == "cuda":
        return _start_on_gpu(settings, model_spec, is_offloaded, device)
    layer = model_spec.full_attention("scan")
    fixed = FIXED_BYTES // (layer.kv_heads * layer.head_dim * 8)
    fetches = ROWS_PER_FETCH * settings.scan_keys * layer.query_heads // layer.kv_heads
    return (fixed + fetches) * (1 if is_offloaded else LATER_ON_PAGES)


def _start_on_gpu(
    settings: ScanSettings, model_spec: ModelSpec, is_offloaded: bool, device: torch.device
) -> float:
    """The planes cross PCIe, and so do exact rows, while dense attention reads the GPU's memory."""
    layer = model_spec.full_attention("scan")
    # K and V, in 16 bits or on INT4 pages.
    row_bytes = layer.head_dim * (4 if is_offloaded else 1)
    saved = row_bytes / GPU_BYTES_PER_SECOND - settings.scan_bits / 8 / PCIE_BYTES_PER_SECOND
    fetched = settings.scan_keys * layer.query_heads * row_bytes if is_offloaded else 0
    fixed = EAGER_LAYER_SECONDS + fetched / PCIE_BYTES_PER_SECOND
    start = fixed // (saved * layer.kv_heads) if saved > 0 else math.inf
    if is_offloaded:
        room = GPU_MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory
        # A window's layers stop growing.
        near, far = (model_spec.bfloat16_bytes(model_spec.context + more) for more in (0, 1024))
        start = min(start, room * 1024 // (far - near))
    return max(start, settings.scan_keys)


def can_start(
    settings: ScanSettings, model_spec: ModelSpec, is_offloaded: bool, device: torch.device
) -> bool:
    """Whether the scan starts within the model's context. Warns if it does not."""
    if (start := start_length(settings, model_spec, is_offloaded, device)) > model_spec.context:
        late = f"the scan would start at {start:,.0f} tokens, past this model's context"
        never = "a GPU reads its own memory faster than the scan reads the host's"
        warn(
            f"{late if start < math.inf else never}, so attention stays dense; "
            "scan_from starts it before it pays"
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
    device, folder = model.device, settings.scan_dir
    start = int(start_length(settings, model_spec, is_offloaded, device))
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
