"""The settings to compare. They share one loaded model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from accel.compression.stages.early_exit import ExitPart
from accel.config.early_exit import ExitSettings
from accel.config.model import Settings
from accel.errors import AccelError
from accel.hf.drafting import self_source
from accel.hf.generation import with_plain_generation
from accel.hf.loading import load_exact
from accel.hf.own_layers import layers_of
from accel.hf.runtime import runtime_of
from accel.hf.self_drafts.finding import find_self_drafts
from accel.io.bundle import Bundle
from accel.io.checkpoint import Checkpoint
from accel.runtime.draft_sources import DRAFTER
from bench.engines.answering import Answerer, Answers, Prompts
from drafters.self_drafting.sbd.drafting import BlockFillers
from drafters.self_drafting.tide.exits import Exits

WHOLE = "whole model"


@dataclass(frozen=True)
class Setting:
    model: Any
    exits: Exits | None = None
    blocks: BlockFillers | None = None

    @property
    def device(self) -> torch.device:
        return torch.device(self.model.device)

    @contextmanager
    def applied(self) -> Iterator[None]:
        runtime_of(self.model).exits = self.exits
        try:
            yield
        finally:
            runtime_of(self.model).exits = None

    def answer(self, prompts: Prompts, tokens: int) -> Answers:
        with self.applied():
            sources: dict[str, Any] = {DRAFTER: self.blocks} if self.blocks else {}
            return Answerer(self.model, None, sources).answer(prompts, tokens)


def settings_for(
    target: Checkpoint,
    bundle: Bundle | None,
    thresholds: Sequence[float],
    draft: str | None,
    bounds: Sequence[float],
    device: torch.device,
) -> dict[str, Setting]:
    """The whole model comes first. A bundle's own threshold is always among them."""
    routers = (
        ExitPart.find(ExitSettings(), bundle, target) if thresholds or ExitPart.of(bundle) else None
    )
    found = bounds and find_self_drafts(Settings(draft=draft, unverified_blocks=bounds[0]), target)
    if not (routers or found):
        raise AccelError("give a bundle with early exits, or --draft and --unverified-blocks")
    model = with_plain_generation(load_exact(target, device, None), target.tokenizer)
    settings, runtime = {WHOLE: Setting(model)}, runtime_of(model)
    if routers:
        layers_of(model, "early_exit='tide'")
        for threshold in sorted({routers.threshold, *thresholds}, reverse=True):
            name = f"exit_threshold {threshold:g}" + " (default)" * (threshold == routers.threshold)
            exits = replace(routers, threshold=threshold).exits(runtime.depth, runtime.like)
            settings[name] = Setting(model, exits)
    if found:
        source = self_source(found, model)[DRAFTER]
        assert isinstance(source, BlockFillers)
        for bound in bounds:
            blocks = replace(source, trusted_bound=bound)
            settings[f"unverified_blocks {bound:g}"] = Setting(model, blocks=blocks)
    return settings
