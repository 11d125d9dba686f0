"""Loads a checkpoint into the transformers host, and turns on what its settings ask for."""

import os
from functools import partial
from typing import Any

import torch

from accel.config.draft import PREFIX_DRAFTS, REQUEST
from accel.config.model import DTYPES, LoadOptions, Settings
from accel.config.schema import NONE
from accel.config.weights import WeightSettings
from accel.errors import AccelError, warn
from accel.hf import model as host
from accel.hf import placement
from accel.hf.adapters import apply_adapter
from accel.hf.adoption import adopt
from accel.hf.device_map import devices_of
from accel.hf.drafting import self_source, sources_for
from accel.hf.model_drafts import ModelDrafter
from accel.hf.runtime import runtime_of
from accel.hf.self_drafts.finding import SelfDrafts, find_self_drafts
from accel.hf.third_party_weights import ThirdPartyWeight
from accel.hf.trial import check_layers, try_host
from accel.io.adapter_files import find_adapter
from accel.io.bundle import Bundle
from accel.io.checkpoint import Checkpoint
from accel.io.loaded import LoadedModel
from accel.probe.configs import text_config
from accel.resolve import Parts, locate_draft_model, resolve
from accel.runtime import draft_sources
from accel.runtime.checks import check_settings
from accel.runtime.devices import usable_device, warn_if_slow
from accel.runtime.kernel_checks import check_pages

# The share of a model that may stay on PyTorch's float32 products before that is announced.
_MOST_UNCONVERTED = 0.1
# On a CPU, reading more of a prompt would cost a draft model more time than its drafts save.
CPU_DRAFT_PROMPT = 320


def load(checkpoint: Checkpoint, bundle: Bundle | None, options: LoadOptions) -> Any:
    """Loads the result of `locate`. The options must be validated."""
    settings = resolve(options, bundle)
    checkpoint = checkpoint.read_as(settings.weights)
    check_settings(settings, checkpoint.model_spec)
    parts = Parts.find(settings, bundle, checkpoint)
    name, token = options.get("adapter"), options.get("token")
    small = locate_draft_model(settings.draft, checkpoint, token)
    drafter = None if small else draft_sources.find_drafter(settings.draft, checkpoint, token)
    own = find_self_drafts(settings, checkpoint, parts.exits, token)
    adapter = find_adapter(os.fspath(name), token) if name else None
    _check_adapter(settings, own, bool(adapter))
    if settings.early_exit:
        check_layers(checkpoint.anatomy, "early_exit='tide'")
    if settings.documents:
        check_layers(checkpoint.anatomy, f"documents={settings.documents!r}")
    if options.get("device") and options.get("device_map") is not None:
        raise AccelError("give device or device_map, not both")

    device, dtype = options.get("device_map", options.get("device")), options.get("dtype")
    model = load_exact(checkpoint, device, dtype, is_map="device_map" in options)
    if adapter:
        apply_adapter(model, adapter)
    host.use_parts(model, parts, None if parts.kv.settings.is_exact else checkpoint.tokenizer)
    _check_kernels(model)
    runtime = runtime_of(model)
    has_graphs = options.get("cuda_graphs") is not False
    runtime.graphs = runtime.graphs if has_graphs else None
    runtime.bypasses_adapters = settings.bypasses_adapters
    runtime.is_private = bool(bundle and bundle.is_private)
    if parts.draft:
        is_shared = settings.draft_memory != REQUEST
        runtime.sources = sources_for(drafter, model, settings.draft, parts.draft.table, is_shared)
        draft = small or settings.draft
        runtime.sources |= self_source(own, model) if own else {}
        if source := model_source(checkpoint, draft, model.device, dtype, has_graphs):
            runtime.sources[draft_sources.DRAFTER] = source
        # A checkpoint that asks for transformers' drafts would turn ours off.
        model.generation_config.prompt_lookup_num_tokens = None
    return model


def _check_adapter(settings: Settings, own: SelfDrafts | None, has_adapter: bool) -> None:
    if has_adapter and (name := settings.bypasses_adapters):
        raise AccelError(f"{name} does not go with an adapter; merge it into the model first")
    if own and own.files and own.files.has_adapter and not has_adapter:
        warn(f"{own.name} was trained with a LoRA; it drafts worse without that as the adapter")


def model_source(
    target: Checkpoint,
    draft: str | tuple[Checkpoint, Bundle | None] | None,
    device: torch.device,
    dtype: Any,
    has_graphs: bool = True,
) -> "partial[ModelDrafter] | None":
    """The result of `locate_draft_model`, or the target at fewer bits if the option says so."""
    vocabulary = text_config(target.config).vocab_size
    if isinstance(draft, tuple):
        return small_model_source(*draft, vocabulary, device, dtype, has_graphs)
    if not (bits := PREFIX_DRAFTS.get(draft or "")):
        return None
    model = load_exact(target.read_as(WeightSettings(bits, 0)), device, dtype)
    runtime_of(model).graphs = runtime_of(model).graphs if has_graphs else None
    return partial(ModelDrafter, model, vocabulary)


def small_model_source(
    checkpoint: Checkpoint,
    bundle: Bundle | None,
    vocabulary: int,
    device: torch.device,
    dtype: Any,
    has_graphs: bool = True,
) -> "partial[ModelDrafter]":
    """`vocabulary` is the target's size."""
    # Its cache is rolled back in every round, and is short.
    plain: LoadOptions = {"draft": NONE, "evict": NONE, "scan": NONE, "early_exit": NONE}
    model = load(
        checkpoint, bundle, plain | {"device": device, "dtype": dtype, "cuda_graphs": has_graphs}
    )
    most_read = CPU_DRAFT_PROMPT if device.type == "cpu" else None
    return partial(ModelDrafter, model, vocabulary, most_read)


def load_exact(
    checkpoint: Checkpoint, device: Any, dtype: str | torch.dtype | None, is_map: bool = False
) -> Any:
    """The checkpoint on our kernels, with exact pages. If `is_map`, `device` is a `device_map`."""
    is_loaded, wanted = isinstance(checkpoint, LoadedModel), _dtype(dtype)
    devices = devices_of(device) if is_map else {"": usable_device(device)}
    try_host(checkpoint.anatomy)
    # Widening the weights would double their traffic and change no result.
    is_cpu = not isinstance(devices, str) and all(on.type == "cpu" for on in devices.values())
    if is_cpu and wanted is torch.float32:
        wanted = checkpoint.lossless_dtype()
    plain, is_placed = checkpoint.load_for_host(wanted or "auto", devices)
    placement.remove_hooks(plain)
    if is_placed and isinstance(devices, str):
        devices = placement.as_loaded(plain)
    if device is not None or not is_loaded:
        placement.place(plain, checkpoint.anatomy, devices)
    model = adopt(plain, checkpoint.anatomy, owns_weights=not is_loaded)
    for place in set(runtime_of(model).devices):
        warn_if_slow(place)
    _warn_of_stock_products(model)
    _check_kernels(model)
    return model


def _warn_of_stock_products(model: Any) -> None:
    if any(isinstance(getattr(m, "matrix", None), ThirdPartyWeight) for m in model.modules()):
        warn(
            "layers that another tool has quantized run on that tool's kernels, which may be slower"
        )
    is_idle = runtime_of(model).anatomy.is_idle
    left = {k: x.numel() for k, x in model.named_parameters() if x.is_cpu and not is_idle(k)}
    if (
        max(left.values(), default=0) > 1 << 20
        and sum(left.values()) > _MOST_UNCONVERTED * model.num_parameters()
    ):
        warn(
            f"the model computes with weights such as {max(left, key=left.__getitem__)} itself, so "
            "they stay in float32 on PyTorch's products, which are slower"
        )


def _check_kernels(model: Any) -> None:
    runtime = runtime_of(model)
    evicts = bool(runtime.parts.eviction)
    for shape, spec, device in zip(
        runtime.model_spec.layers, runtime.specs, runtime.devices, strict=True
    ):
        group = shape.query_heads // shape.kv_heads
        check_pages([spec], group, runtime.dtype_on(device), device, evicts, runtime.scan)


def _dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    name = str(dtype or "auto").removeprefix("torch.")
    if name not in ("auto", *DTYPES):
        raise AccelError(f"unknown dtype {name!r}; choose from {', '.join(DTYPES)}")
    return None if name == "auto" else getattr(torch, name)
