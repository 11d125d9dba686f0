"""`accel.load`."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch

from accel import options
from accel.data import prompts
from accel.errors import AccelError, first_line
from accel.eviction import choice
from accel.hf import model as host
from accel.hf.drafting import sources_for
from accel.hf.prefix_drafts import PrefixDrafter
from accel.io import bundle
from accel.io.checkpoint import Checkpoint
from accel.options import EvictOptions, KVOptions, ScanOptions, WeightOptions
from accel.runtime import draft_sources, kernel_checks, scanning
from accel.runtime.devices import warn_if_slow
from drafters.base import Source

P = ParamSpec("P")
T = TypeVar("T")


def with_cpu_as_default(function: Callable[P, T]) -> Callable[P, T]:
    """Files are read and fitted on the CPU. A default CUDA device is only where the model goes."""

    @wraps(function)
    def guarded(*arguments: P.args, **keywords: P.kwargs) -> T:
        default = torch.get_default_device()
        if default.type == "cuda" and keywords.get("device") in (None, "auto"):
            keywords["device"] = default
        with nullcontext() if default.type == "cpu" else torch.device("cpu"):
            return function(*arguments, **keywords)

    return guarded


@with_cpu_as_default
def load(
    source: str | Path,
    *,
    kv: str | None = None,
    kv_transform: str | None = None,
    sinks: int | None = None,
    recent: int | None = None,
    draft: str | Path | None = None,
    evict: str | Path | None = None,
    keep: float | None = None,
    kv_budget: int | None = None,
    scan: str | None = None,
    scan_bits: int | None = None,
    scan_keys: int | None = None,
    scan_from: int | None = None,
    scan_dir: str | Path | None = None,
    weight_bits: int | None = None,
    shortlist: int | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    base: str | Path | None = None,
) -> Any:
    """Loads a transformers model that decodes on accel's kernels and cache.

    Options that are given override a bundle's.

    Args:
        source: a hub id, a checkpoint folder or a bundle.
        kv: "exact" (the default without a bundle), "int8", "int4", "int2", a mix such as "k4v2",
            or "kv4-rl".
        kv_transform: "hadamard" (the default without a bundle), or the bundle's own.
        sinks: how many first tokens are also kept in 16 bits.
        recent: how many latest tokens are also kept in 16 bits.
        draft: "lookup" decodes speculatively, with drafts copied from the prompt and the output.
            A drafter's folder or hub id adds that drafter. "auto" adds accel's own, if it has one
            for this model. "rrq2", "rrq4" and "rrq6" add an RRQ checkpoint's own first planes.
            "none" turns a bundle's off.
        evict: drops tokens from the cache: the bundle's own policy, "window", "key-norm", the
            folder or hub id of a scorer, or "none". It spares the sinks and recent tokens.
        keep: the share of the other tokens that stays.
        kv_budget: in place of `keep`, the tokens that each head holds after an eviction.
        scan: "fathom" attends to the keys that a scan of their bit planes ranks highest.
        scan_bits: how many bits of each key it reads.
        scan_keys: how many keys each query head attends to.
        scan_from: the length from which it scans. By default that is about where it pays.
        scan_dir: a folder that its store is mapped from, in place of memory.
        weight_bits: 2, 4, 6 or 8, for RRQ weights. Only those planes are read.
        shortlist: how many of a packed head's largest logits are recomputed from its tied table.
        device: by default torch's default CUDA device, if there is one.
        dtype: the checkpoint's by default. A CPU always computes in float32, and there a 16-bit
            dtype only rounds the stored weights.
        base: where a bundle's base model is, if it has moved.
    """
    chosen = KVOptions(kv, kv_transform, sinks, recent)
    options.check_draft(draft)
    reading = WeightOptions(weight_bits, shortlist)
    evicting = EvictOptions(evict, keep, kv_budget)
    sparse = ScanOptions(scan, scan_bits, scan_keys, scan_from, scan_dir)
    checkpoint, opened = bundle.locate(source, base)
    return load_located(
        checkpoint.read_as(reading), opened, chosen, device, dtype, draft, evicting, sparse
    )


def load_located(
    checkpoint: Checkpoint,
    opened: bundle.Bundle | None,
    chosen: KVOptions,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    draft: str | Path | None = None,
    evicting: EvictOptions | None = None,
    sparse: ScanOptions | None = None,
) -> Any:
    """`load`, for what `bundle.locate` has found."""
    settings = bundle.resolve(chosen, opened, checkpoint.name)
    wanted = choice.resolve(evicting or EvictOptions(), chosen, settings, checkpoint, opened)
    eviction = choice.find(wanted, checkpoint, opened) if wanted else None
    if scan := (sparse or ScanOptions()).resolve(opened.scan if opened else None):
        scanning.check(scan, checkpoint.model_spec, wanted)
    draft = bundle.resolve_draft(draft, opened)
    drafter = draft_sources.find_drafter(draft, checkpoint)

    model = load_exact(checkpoint, device, dtype)
    runtime = host.runtime_of(model)
    runtime.bundle, runtime.draft = opened, str(draft) if draft else None
    if opened and settings.is_calibrated:
        host.use_transforms(model, settings, opened.transforms)
    elif settings.kv != options.EXACT:
        sizes = (model.config.vocab_size, checkpoint.model_spec.context)
        stored = opened.probe if opened else None
        host.use_probe(model, settings, stored or prompts.probe_ids(checkpoint.tokenizer, *sizes))
    if eviction:
        host.use_eviction(model, eviction)
    if scan:
        host.use_scan(model, scan, opened.scan_bases if opened else ())
    _check_kernels(model)
    if draft:
        runtime.sources = sources_for(drafter, model)
        runtime.sources |= prefix_source(checkpoint, draft, device, dtype)
        # A checkpoint that asks for transformers' drafts would turn ours off.
        model.generation_config.prompt_lookup_num_tokens = None
    return model


def prefix_source(checkpoint: Checkpoint, draft: Any, device: Any, dtype: Any) -> dict[str, Source]:
    """A second copy of the model at fewer bits, if `draft` asks for one."""
    if not (bits := options.PREFIX_DRAFTS.get(draft)):
        return {}
    coarse = load_exact(checkpoint.read_as(WeightOptions(bits, 0)), device, dtype)
    return {draft_sources.DRAFTER: partial(PrefixDrafter, coarse)}


def load_exact(
    checkpoint: Checkpoint, device: str | torch.device | None, dtype: str | torch.dtype | None
) -> Any:
    """The checkpoint on our kernels, with exact pages."""
    place = usable_device(device)
    warn_if_slow(place)
    wanted = _dtype(dtype)
    # Widening the weights would double their traffic and change no result.
    if place.type == "cpu" and wanted is torch.float32:
        wanted = checkpoint.lossless_dtype()
    plain = checkpoint.load_plain(wanted or "auto")
    model = host.adopt(plain.to(place), checkpoint.model_spec)
    _check_kernels(model)
    return model


def _check_kernels(model: Any) -> None:
    own = host.runtime_of(model)
    group = own.model_spec.query_heads // own.model_spec.kv_heads
    kernel_checks.check_pages(own.specs, group, own.dtype, own.device, bool(own.eviction), own.scan)


def usable_device(device: str | torch.device | None) -> torch.device:
    if device is None or device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise AccelError(f"cannot use the device '{device}': {first_line(error)[:200]}") from error


def _dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    name = str(dtype or "auto").removeprefix("torch.")
    if name not in ("auto", *options.DTYPES):
        raise AccelError(f"unknown dtype {name!r}; choose from {', '.join(options.DTYPES)}")
    return None if name == "auto" else getattr(torch, name)
