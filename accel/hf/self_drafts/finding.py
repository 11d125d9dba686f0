"""Finds out whether the `draft` option has the model draft for itself, and checks that it can."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from accel.compression.stages.early_exit import ExitPart
from accel.config.draft import AUTO, MTP, TIDE
from accel.config.model import Settings
from accel.errors import AccelError, warn
from accel.hf.self_drafts import assistant, prediction_head
from accel.hf.trial import check_layers
from accel.io import drafter_config, hub
from accel.io.checkpoint import Checkpoint
from accel.io.drafter_files import CONFIG
from accel.io.loaded import LoadedModel
from accel.io.prediction_heads import PredictionHead
from accel.io.self_drafter_files import SelfDrafterFiles
from accel.runtime import draft_sources
from drafters.base import FINAL, Source
from drafters.block_drafter.drafting import Runner
from drafters.self_drafting import SBD
from drafters.self_drafting.adamtp.drafting import HeadsSource
from drafters.self_drafting.sbd.drafting import BlockFillers
from drafters.self_drafting.target import Target
from drafters.self_drafting.tide.drafting import ExitDrafts

# Google publishes a model's assistant under the model's name with this.
ASSISTANT_SUFFIX = "-assistant"
# Makes what replays a function as a CUDA graph. It is None where there are to be no graphs.
NewRunner = Callable[[], Runner] | None


@dataclass(frozen=True)
class SelfDrafts:
    """No weights are loaded before `build`. `name` is for messages.

    Attributes:
        build: under `auto`, it may fail with a warning and None.
        layer_ids: the aux hidden states that it reads.
        needs_layers: whether its `Target` must have them.
        borrows_pages: whether it uses the model's cache.
        row_bytes: what it holds for a row, by the size of a number, if that is much.
    """

    name: str
    build: Callable[[Target, NewRunner], Source | None]
    layer_ids: tuple[int, ...] = ()
    needs_layers: bool = False
    borrows_pages: bool = False
    row_bytes: Callable[[int], int] = lambda itemsize: 0
    files: SelfDrafterFiles | None = None


def find_self_drafts(
    settings: Settings, target: Checkpoint, exits: ExitPart | None = None, token: Any = None
) -> SelfDrafts | None:
    draft, found = settings.draft or "", None
    config = draft_sources.config_of(draft, token)
    if draft == TIDE:
        found = _early_exits(exits)
    elif draft in (MTP, AUTO):
        tried = partial(_if_usable, target, draft == MTP)
        if found := tried(_own_heads, target, token, draft == MTP):
            found = replace(found, build=partial(tried, found.build))
    elif drafter_config.is_assistant(config):
        found = _assistant(draft, target, token)
    elif drafter_config.is_self_drafter(config):
        found = _trained(SelfDrafterFiles.find(draft, token), target, settings.unverified_blocks)
    is_sbd = found and found.files and found.files.method == SBD
    if settings.unverified_blocks is not None and not is_sbd:
        raise AccelError("unverified_blocks needs a draft from train-drafter --method sbd")
    if found and found.needs_layers:
        check_layers(target.anatomy, found.name)
    return found


def _if_usable(target: Checkpoint, is_required: bool, make: Callable[..., Any], *given: Any) -> Any:
    try:
        return make(*given)
    except AccelError as error:
        if is_required:
            raise AccelError(f"{target.name} cannot use draft='mtp': {error}") from error
        warn(f"{target.name} drafts without its prediction head: {error}")
        return None


def _own_heads(target: Checkpoint, token: Any, is_required: bool) -> SelfDrafts | None:
    name, is_gemma = target.name + ASSISTANT_SUFFIX, "gemma4" in target.config.model_type
    if is_gemma and (Path(name, CONFIG).exists() or hub.has_file(name, CONFIG, token=token)):
        return _assistant(name, target, token)
    has_files = not isinstance(target, LoadedModel) or target.fingerprint()
    if not has_files or not (head := PredictionHead.find(target)):
        if is_required:
            lacking = f"there is no {name}; give its assistant as draft" if is_gemma else ""
            raise AccelError(lacking or "it has no prediction head")
        return None
    prediction_head.anatomy_for(head)

    def build(lent: Target, new_runner: NewRunner) -> Source:
        return prediction_head.HeadSource(head, lent.tables, bool(new_runner))

    return SelfDrafts(
        "draft='mtp'", build, (FINAL,), row_bytes=partial(prediction_head.row_bytes, head)
    )


def _assistant(name: str, target: Checkpoint, token: Any) -> SelfDrafts:
    files = Checkpoint.find_config(name, token=token)
    layers = assistant.shared_layers(files, target)
    files = files.fetched(token, is_checked=True)

    def build(lent: Target, new_runner: NewRunner) -> Source:
        return assistant.AssistantSource(files, layers, lent.tables)

    return SelfDrafts(f"the assistant {name}", build, (FINAL,), borrows_pages=True)


def _trained(files: SelfDrafterFiles, target: Checkpoint, bound: float | None) -> SelfDrafts:
    files.check_fits(target)

    def build(lent: Target, new_runner: NewRunner) -> Source:
        drafter, ids = files.load(lent.device)
        source = drafter.source(lent._replace(tables=lent.tables._replace(ids=ids)))
        if isinstance(source, HeadsSource):
            source.new_runner = new_runner
        if isinstance(source, BlockFillers):
            source.trusted_bound = bound
        return source

    name, runs_layers = f"the {files.method} drafter {files.name}", files.kind.NEEDS_LAYERS
    return SelfDrafts(name, build, files.sizes.layer_ids, runs_layers, runs_layers, files=files)


def _early_exits(exits: ExitPart | None) -> SelfDrafts:
    assert exits

    def build(lent: Target, new_runner: NewRunner) -> Source:
        assert lent.layers
        source = ExitDrafts(exits.routers(lent.layers.norm.weight), lent.tables, lent.layers)
        if not source.routers:
            warn("no router is ever sure enough for a draft to pay, so only n-grams draft")
        return source

    return SelfDrafts("draft='tide'", build, needs_layers=True, borrows_pages=True)
