"""Finds out whether the `draft` option has the model draft for itself, and checks that it can."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from accel.compression.stages.early_exit import ExitPart
from accel.config.draft import AUTO, MTP, TIDE
from accel.config.model import Settings
from accel.errors import AccelError, first_line, warn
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
        layer_ids: the aux hidden states that it reads.
        needs_layers: whether its `Target` must have them.
        borrows_pages: whether it uses the model's cache.
        row_bytes: what it holds for a row, by the size of a number, if that is much.
        is_optional: whether `auto` has chosen it.
    """

    name: str
    build: Callable[[Target, NewRunner], Source]
    layer_ids: tuple[int, ...] = ()
    needs_layers: bool = False
    borrows_pages: bool = False
    row_bytes: Callable[[int], int] = lambda itemsize: 0
    files: SelfDrafterFiles | None = None
    is_optional: bool = False

    def go_without(self, reason: object) -> None:
        _go_without(self.name, reason, self.is_optional)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """If it is optional, a failure inside is only a warning."""
        try:
            yield
        except (AccelError, torch.OutOfMemoryError) as error:
            self.go_without(first_line(error))


def find_self_drafts(
    settings: Settings, target: Checkpoint, exits: ExitPart | None = None, token: Any = None
) -> SelfDrafts | None:
    draft, found = settings.draft or "", None
    config = draft_sources.config_of(draft, token)
    if draft == TIDE:
        found = _early_exits(exits)
    elif draft in (MTP, AUTO):
        try:
            found = _own_heads(target, token, is_required=draft == MTP)
        except AccelError as error:
            _go_without(f"the prediction head of {target.name}", error, draft == AUTO)
        found = found and replace(found, is_optional=draft == AUTO)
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


def _go_without(name: str, reason: object, is_optional: bool) -> None:
    if not is_optional:
        raise AccelError(f"cannot use {name}: {reason}")
    warn(f"drafting without {name}: {reason}")


def _own_heads(target: Checkpoint, token: Any, is_required: bool) -> SelfDrafts | None:
    name, is_gemma = target.name + ASSISTANT_SUFFIX, "gemma4" in target.config.model_type
    # A local model's name must not be taken for that of somebody's repository.
    is_published = is_gemma and target.revision and hub.has_file(name, CONFIG, token=token)
    if is_published or (is_gemma and Path(name, CONFIG).exists()):
        return _assistant(name, target, token)
    has_files = not isinstance(target, LoadedModel) or target.fingerprint()
    if not has_files or not (head := PredictionHead.find(target)):
        if is_required:
            lacking = f"there is no {name}; give its assistant as draft" if is_gemma else ""
            raise AccelError(lacking or "the checkpoint has none")
        return None
    prediction_head.anatomy_for(head)

    def build(lent: Target, new_runner: NewRunner) -> Source:
        return prediction_head.HeadSource(head, lent.tables, bool(new_runner))

    return SelfDrafts(
        f"the prediction head of {target.name}",
        build,
        (FINAL,),
        row_bytes=partial(prediction_head.row_bytes, head),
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
