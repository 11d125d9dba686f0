"""Loads a checkpoint into the transformers host, and turns on what its settings ask for."""

from functools import partial
from typing import Any

import torch

from accel.config.draft import PREFIX_DRAFTS
from accel.config.model import DTYPES, LoadOptions
from accel.config.weights import WeightSettings
from accel.errors import AccelError
from accel.hf import model as host
from accel.hf.drafting import sources_for
from accel.hf.prefix_drafts import PrefixDrafter
from accel.io.bundle import Bundle
from accel.io.checkpoint import Checkpoint
from accel.resolve import Parts, resolve
from accel.runtime import draft_sources
from accel.runtime.checks import check_settings
from accel.runtime.devices import usable_device, warn_if_slow
from accel.runtime.kernel_checks import check_pages
from drafters.base import Source


def load(checkpoint: Checkpoint, bundle: Bundle | None, options: LoadOptions) -> Any:
    """Loads the result of `locate`. The options must be validated."""
    settings = resolve(options, bundle)
    checkpoint = checkpoint.read_as(settings.weights)
    check_settings(settings, checkpoint.model_spec, checkpoint.name)
    parts = Parts.find(settings, bundle, checkpoint)
    drafter = draft_sources.find_drafter(settings.draft, checkpoint)

    device, dtype = options.get("device"), options.get("dtype")
    model = load_exact(checkpoint, device, dtype)
    host.use_parts(model, parts, None if parts.kv.settings.is_exact else checkpoint.tokenizer)
    _check_kernels(model)
    runtime = host.runtime_of(model)
    runtime.is_private = bool(bundle and bundle.is_private)
    if settings.draft:
        runtime.sources = sources_for(drafter, model, settings.draft)
        runtime.sources |= prefix_source(checkpoint, settings.draft, device, dtype)
        # A checkpoint that asks for transformers' drafts would turn ours off.
        model.generation_config.prompt_lookup_num_tokens = None
    return model


def prefix_source(checkpoint: Checkpoint, draft: Any, device: Any, dtype: Any) -> dict[str, Source]:
    """A second copy of the model at fewer bits, if `draft` asks for one."""
    if not (bits := PREFIX_DRAFTS.get(draft)):
        return {}
    coarse = load_exact(checkpoint.read_as(WeightSettings(bits, 0)), device, dtype)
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
    runtime = host.runtime_of(model)
    group = runtime.model_spec.query_heads // runtime.model_spec.kv_heads
    evicts = bool(runtime.parts.eviction)
    check_pages(runtime.specs, group, runtime.dtype, runtime.device, evicts, runtime.scan)


def _dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    name = str(dtype or "auto").removeprefix("torch.")
    if name not in ("auto", *DTYPES):
        raise AccelError(f"unknown dtype {name!r}; choose from {', '.join(DTYPES)}")
    return None if name == "auto" else getattr(torch, name)
