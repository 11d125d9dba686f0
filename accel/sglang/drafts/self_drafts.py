"""A model that drafts for itself, or leaves early: the launcher's checks, and the source."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from accel.compression.parts import open_bundle
from accel.compression.stages.early_exit import ExitPart
from accel.config.draft import AUTO
from accel.errors import AccelError, warn
from accel.hf.self_drafts.finding import NewRunner, find_self_drafts
from accel.hf.trial import check_layers
from accel.io.checkpoint import Checkpoint
from accel.resolve import Parts
from accel.runtime.lent_pages import LentPages
from accel.sglang import support
from accel.sglang.drafts import shared_tables
from accel.sglang.plan import Plan, SelfDrafting
from drafters.base import FINAL, Source
from drafters.dflash.shape import Tables
from drafters.self_drafting.target import Target
from quant.transfers import upload


def planned(
    plan: Plan, server_args: Any, learns: bool, target: Checkpoint, parts: Parts, config: Any
) -> Plan:
    """For the launcher. `config` is SGLang's."""
    methods = plan.methods
    if plan.has_lora and (name := methods.bypasses_adapters):
        raise AccelError(f"{name} does not go with LoRA adapters")
    if methods.early_exit:
        check_layers(target.anatomy, "early_exit='tide'")
        _check_own_layers("early_exit='tide'", plan, server_args)
    if methods.draft == AUTO and (learns or not plan.model_spec):
        return plan
    if not (found := find_self_drafts(methods, target, parts.exits)):
        return plan
    if learns:
        raise AccelError(f"--learn trains a block drafter, and does not go with {found.name}")
    if found.needs_layers:
        _check_own_layers(found.name, plan, server_args)
    if found.borrows_pages and server_args.tp_size > 1:
        found.go_without("it reads every head's cache, so it does not go with --tp-size")
        return plan
    if found.borrows_pages and found.is_optional and not plan.has_own_pool:
        found.go_without("it needs accel's pool in place of SGLang's; for that, give --draft mtp")
        return plan
    if found.files and found.files.has_adapter and not plan.has_lora:
        warn(
            f"{found.name} was trained with a LoRA; serve its folder as one too, or it drafts worse"
        )
    reads_final = found.layer_ids == (FINAL,)
    if aux_layers := None if reads_final else list(found.layer_ids) or None:
        support.check_aux_layers(found.layer_ids, config)
    needs = (reads_final, found.borrows_pages, found.row_bytes(4 if plan.is_cpu else 2))
    own = SelfDrafting(target.name, str(target.folder), target.revision, *needs)
    return replace(plan, self_drafting=own, aux_layers=aux_layers)


def exits_of(plan: Plan) -> ExitPart | None:
    """The bundle's routers, if it has any."""
    if not plan.bundle or not ExitPart.of(bundle := open_bundle(plan.bundle)):
        return None
    return ExitPart.find(plan.methods.early_exit, bundle, Checkpoint(plan.model, Path(plan.model)))


def source_for(plan: Plan, model: Any, is_first: bool, new_runner: NewRunner) -> Source | None:
    """Every rank calls this, and the first gets the source. `model` is SGLang's."""
    own = plan.self_drafting
    assert own
    target = Checkpoint(own.model, Path(own.folder), own.revision)
    if not (found := find_self_drafts(plan.methods, target, exits_of(plan))):
        return None
    with found.loading():
        tables, layers = shared_tables.tables(model), getattr(model, "accel_layers", None)
        if found.needs_layers and not layers:
            raise AccelError("this model's layers cannot be fused in a server")
        return found.build(Target(Tables(*tables), layers), new_runner) if is_first else None
    return None


def lent_pages(
    runner: Any, rows: Sequence[int], lengths: Sequence[int], room: Sequence[int] | None
) -> LentPages:
    """The scheduler has given each request slots for a whole block. Verifying opens them again."""
    pool, slots = runner.token_to_kv_pool.shared, runner.req_to_token_pool.req_to_token
    counts = room or [1] * len(rows)
    held, starts, new = upload([rows, lengths, counts], slots.device)
    batches = pool.batches(slots, held, starts, new, max(counts))
    return LentPages(lambda n: (pool.layers[n], batches[n]), range(len(rows)), lengths)


def _check_own_layers(feature: str, plan: Plan, server_args: Any) -> None:
    if not plan.is_cpu:
        raise AccelError(
            f"{feature} runs the model's layers itself, which a server does only on a CPU"
        )
    if server_args.tp_size > 1:
        raise AccelError(f"{feature} does not go with --tp-size")
