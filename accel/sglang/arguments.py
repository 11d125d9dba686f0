"""Runs in the launcher: resolves accel's options into a `Plan` and SGLang server arguments."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.hf_transformers import get_config

from accel.config.draft import NGRAM
from accel.config.model import DTYPES
from accel.config.serve import ServeOptions
from accel.errors import AccelError
from accel.io import bundle, hub
from accel.io.checkpoint import MANIFEST, Checkpoint
from accel.io.packing_config import check_options, is_packed
from accel.resolve import Parts, locate, locate_draft_model
from accel.resolve import resolve as resolve_settings
from accel.runtime import scanning
from accel.runtime.checks import check_settings
from accel.runtime.devices import warn_if_slow
from accel.runtime.draft_sources import find_drafter
from accel.sglang import ASKED, BLOCKS_BACKEND, NAME, features, flags, hooks, reference, support
from accel.sglang.documents.planning import documents_for
from accel.sglang.drafts import self_drafts
from accel.sglang.features import cpu, pool
from accel.sglang.plan import VARIABLE, Plan
from accel.train.online import resolve as learning
from accel.train.online.loop import fresh_shape
from accel.utils import loopback
from drafters.dflash.shape import HIDDEN_CONTEXT
from drafters.sources import SOURCES

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}

# Environment variables set by the previous launch, which the next one must not inherit.
_exported: list[str] = [VARIABLE]


def resolve(server_args: Any, previous: Callable[[Any], None]) -> None:
    """The first step of SGLang's resolution of its arguments."""
    previous(server_args)
    while _exported:
        os.environ.pop(_exported.pop(), None)
    try:
        options = flags.given_options(server_args)
        is_asked = bool(options) or bundle.is_bundle(server_args.model_path)
        is_asked = is_asked or ASKED in os.environ
        if is_asked or os.environ.get("SGLANG_PLATFORM") == NAME:
            _prepare(server_args, options if is_asked else None)
    except AccelError as error:
        if flags.came_from_command_line(server_args) and not os.environ.get("ACCEL_DEBUG"):
            raise SystemExit(f"accel: error: {error}") from None
        raise


def confirm(server_args: Any, previous: Callable[[Any], None]) -> None:
    """A late step: fail if SGLang has changed a setting that our pool depends on."""
    previous(server_args)
    if (plan := Plan.inherited()) and plan.has_own_pool:
        pool.check_arguments(resolving_view(server_args), "SGLang chose")


def _prepare(server_args: Any, options: ServeOptions | None) -> None:
    is_single_node = server_args.nnodes == 1 and not server_args.dist_init_addr
    rendezvous = loopback.new_rendezvous() if is_single_node else None
    plan = Plan(
        _device(server_args) == "cpu",
        rendezvous,
        algorithm=(server_args.speculative_algorithm or "").upper() or None,
        has_lora=bool(server_args.enable_lora or server_args.lora_paths),
    )
    settings: dict[str, Any] = {}
    if is_single_node and server_args.nccl_port is None:
        settings["nccl_port"] = loopback.free_port()
    if plan.is_cpu:
        plain = BLOCKS_BACKEND if server_args.speculative_algorithm else "torch_native"
        backend = server_args.attention_backend or plain
        # An idle scheduler would spin on a core that the user's other work needs.
        settings |= {"device": "cpu", "attention_backend": backend, "sleep_on_idle": True}
    if options is not None:
        support.check_settings(server_args)
        plan = _with_options(plan, server_args, options, settings)
    for feature in features.needed_by(plan):
        settings |= feature.arguments(plan, server_args)
    settings |= hooks.check(plan)
    declare_resolution(server_args, NAME, **settings)

    variables = loopback.environment(server_args.host) if is_single_node else {}
    variables |= cpu.environment() if plan.is_cpu else {}
    for name, value in (variables | {VARIABLE: plan.encoded()}).items():
        if name not in os.environ:
            os.environ[name] = value
            _exported.append(name)


def _with_options(
    plan: Plan, server_args: Any, options: ServeOptions, settings: dict[str, Any]
) -> Plan:
    """Complete the plan, and add the server arguments that it needs to `settings`."""
    model, revision, base = server_args.model_path, server_args.revision, options.get("base")
    opened, checkpoint = None, None
    is_located = bundle.is_bundle(model) or base or hub.has_file(model, MANIFEST, revision=revision)
    if is_located or is_packed(getattr(_config(server_args, model), "quantization_config", None)):
        checkpoint, opened = locate(model, base, revision=revision)
        settings["served_model_name"] = server_args.served_model_name or model
        model = settings["model_path"] = str(checkpoint.folder)
    config = _config(server_args, model)
    probed = (model, revision, server_args.json_model_override_args)
    spec = anatomy.spec if (anatomy := reference.anatomy(*probed)) else None
    settings |= support.check_model(server_args, config, spec, plan.is_cpu)

    methods, documents = documents_for(options, resolve_settings(options, opened), anatomy)
    if spec:
        check_settings(methods, spec)
    else:
        support.check_unprobed(config, methods, "learn" in options)
    support.check_fitted(config, methods, bool(opened))
    check_options(checkpoint.packing if checkpoint else None, methods.weights, model)
    if methods.eviction:
        # Only fetch it if needed: SGLang may load a plain model from a format that we cannot read.
        checkpoint = checkpoint or Checkpoint.find(model, is_checked=True, revision=revision)
    parts = Parts.find(methods, opened, checkpoint or Checkpoint(model, Path(model)))
    device = torch.device(_device(server_args))
    if spec and methods.scan and not scanning.can_start(methods.scan, spec, False, device):
        methods = replace(methods, scan=None)
    if "learn" in options:
        methods = replace(methods, draft=methods.draft or NGRAM)
    plan = replace(
        plan,
        settings=methods,
        model_spec=spec,
        probed=probed if spec and not support.reorders_keys(config) else None,
        has_windows=support.has_windows(config, spec),
        model=str(checkpoint.folder) if checkpoint else model,
        bundle=str(opened.folder.resolve()) if opened else None,
        is_packed=bool(checkpoint and checkpoint.packing),
        weight_dtype=_weight_dtype(server_args, model, config),
        pool_bytes=int(gb * 1e9) if (gb := options.get("pool_gb")) else None,
        draft_requests=options.get("draft_requests"),
        documents=documents,
    )

    if checkpoint and (packing := checkpoint.read_as(methods.weights).packing):
        support.check_packed(server_args, config, packing)
        packing.warn_if_ruined([packing.setting])
        overrides = json.loads(server_args.json_model_override_args)
        settings["json_model_override_args"] = json.dumps(
            overrides | {"quantization_config": packing.body}
        )
    if plan.has_own_pool:
        warn_if_slow(device)
    elif plan.pool_bytes:
        raise AccelError("an exact cache on a GPU is SGLang's own: size it with --max-total-tokens")
    has_drafter = "learn" in options or methods.draft not in (None, *SOURCES)
    if has_drafter or methods.bypasses_adapters:
        target = Checkpoint.find(model, is_checked=True, revision=revision)
        # A bundle's base is known by its own name, and so is its assistant.
        named, learns = checkpoint or target, "learn" in options
        plan = self_drafts.planned(plan, server_args, learns, named, parts, config)
        if has_drafter and not plan.self_drafting:
            plan = _with_drafter(plan, server_args, options, target, config)
    return plan


def _with_drafter(
    plan: Plan, server_args: Any, options: ServeOptions, target: Checkpoint, config: Any
) -> Plan:
    if found := locate_draft_model(plan.methods.draft, target):
        if "learn" in options:
            raise AccelError("--learn trains a block drafter, and does not go with a draft model")
        return replace(plan, draft_model=found[0].model_spec)
    files = learning.resumed(options, target) or find_drafter(plan.methods.draft, target)
    if files and files.shape.context != HIDDEN_CONTEXT:
        raise AccelError(
            f"the drafter {files.name} has the {files.shape.context} context, which runs in the "
            "transformers host only; train one with --draft-context hidden"
        )
    if not (files or "learn" in options):
        return plan
    if "learn" in options and server_args.dp_size > 1:
        raise AccelError("--learn does not go with --dp-size; give each server its own folder")
    device = _device(server_args)
    shape = files.shape if files else fresh_shape(target, device)
    support.check_aux_layers(shape.layer_ids, config)
    job = learning.resolve(options, target, files, shape, device) if "learn" in options else None
    drafter = str(files.folder) if files else None
    return replace(plan, drafter=drafter, aux_layers=list(shape.layer_ids), learning=job)


def _device(server_args: Any) -> str:
    found = torch.accelerator.current_accelerator(check_available=True)
    default = "cpu" if found is None or os.environ.get("SGLANG_PLATFORM") == NAME else found.type
    device = str(server_args.device or default).partition(":")[0]
    if device not in ("cpu", "cuda"):
        raise AccelError(f"accel serves on cpu and cuda, not on {device}")
    if device == "cuda" and not torch.cuda.is_available():
        raise AccelError("there is no CUDA device here that this torch can use")
    return device


def _config(server_args: Any, model: str) -> Any:
    if model.startswith((".", "/", "~")) and not os.path.exists(model):
        raise AccelError(f"there is no folder {model}")
    try:
        overrides = json.loads(server_args.json_model_override_args)
        return get_config(model, server_args.trust_remote_code, server_args.revision, overrides)
    except Exception as error:  # the hub's and the validators' errors have no common base
        raise AccelError(f"cannot read the config of {model}: {hub.reason_of(error)}") from error


def _weight_dtype(server_args: Any, model: str, config: Any) -> str:
    asked = _DTYPE_ALIASES.get(server_args.dtype, server_args.dtype)
    if asked == "float32" and _device(server_args) == "cpu":
        # Upcasting the weights would double their memory traffic and change no result.
        with suppress(AccelError):
            checkpoint = Checkpoint.find(model, is_checked=True, revision=server_args.revision)
            asked = str(checkpoint.lossless_dtype())
    name = str(config.dtype if asked == "auto" else asked).removeprefix("torch.")
    return name if name in DTYPES else "float32"
