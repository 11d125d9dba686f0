"""The options of `accel train-drafter`. None leaves the choice to the device or the budget."""

import math
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, with_config

from accel.config.schema import CONFIG, FOLDER, Choice
from accel.errors import AccelError
from drafters.methods import METHODS
from drafters.self_drafting import ADAMTP, SBD, SELF_DRAFTERS

DEFAULT_MINUTES = 30.0
# The share of a time budget that goes to generating the answers.
WRITING_SHARE = 0.45
LOSSES = ("ce", "distill", "auf", "distill+auf", "segments", "distill+segments")
# The options that do not apply to a method.
_OF_BLOCKS = ("window", "draft_context", "init")
_UNUSED = {ADAMTP: _OF_BLOCKS, SBD: (*_OF_BLOCKS, "layers", "markov", "vocabulary")}

Count = Annotated[int | None, Field(ge=1, lt=2**62)]
Positive = Annotated[float | None, Field(gt=0)]


@with_config(CONFIG)
@dataclass(frozen=True)
class _Budget:
    """Budget."""

    minutes: Positive = None
    """For writing the answers and training (default 30)."""
    training_minutes: Positive = None
    """In place of minutes: for the training alone."""
    steps: Count = None
    """In place of minutes. A seed then gives one result."""
    tokens: Count = None
    """Tokens of answers to write (default: by the budget)."""
    answer_tokens: Annotated[int, Field(ge=2, lt=2**62)] = 256
    """The longest answer."""
    store_gb: Positive = None
    """The most that answers take on disk (8 on a CPU; on a GPU 256, or half of the free disk)."""


@with_config(CONFIG)
@dataclass(frozen=True)
class _Network:
    """Network."""

    layers: Count = None
    """Default: 2 on a CPU, 3 on a GPU. For adamtp, the MLPs before the heads (2)."""
    drafts: Count = None
    """Tokens in a draft (5 on a CPU, 7 on a GPU; for adamtp 4, for sbd 5 and 8)."""
    window: Annotated[int, Field(ge=0, lt=2**62)] = 512
    """Tokens that it looks back; 0 is all."""
    markov: bool = True
    """Give dflash or adamtp a Markov head. Without one, stock SGLang runs dflash."""
    vocabulary: Annotated[int | None, Field(ge=0)] = None
    """Tokens that it can draft (4096 on a CPU, 32768 on a GPU); 0 is all."""


@with_config(CONFIG)
@dataclass(frozen=True)
class _Training:
    """Training."""

    loss: Annotated[str | None, Choice(LOSSES)] = None
    """What each slot learns from (default: distill, and for adamtp distill+segments)."""
    learning_rate: Positive = None
    """Its peak."""
    batch: Count = None
    """Sequences in a step of each process."""
    built_in: Annotated[float, Field(ge=0, le=1)] = 0.0
    """With --data, the share of built-in prompts to mix in."""
    seed: Annotated[int, Field(ge=0, lt=2**62)] = 0
    """For the initial weights and the order of the examples."""
    answer_seed: Annotated[int | None, Field(ge=0, lt=2**62)] = None
    """For the answers (default: the seed)."""
    init: Annotated[str | None, FOLDER] = None
    """A drafter to start from."""


@with_config(CONFIG)
@dataclass(frozen=True)
class _Method:
    """Methods."""

    method: Annotated[str, Choice(["dflash"], METHODS, SELF_DRAFTERS)] = "dflash"
    """What is added to the DFlash backbone. With adamtp and sbd, the model drafts for itself."""
    draft_context: Annotated[str, Choice(["hidden", "kv", "hybrid"])] = "hidden"
    """What the drafter reads of the model."""
    passes: int | None = None
    """For xpress (4), dedit (3), flashmap (1) and sbd (1)."""
    proposal_mix: Annotated[str, Choice(["sure", "unsure", "none"])] = "sure"
    """The slots that dedit's training corrects."""
    causal_editor: bool = False
    """Hide later slots in dedit."""
    lora_rank: Annotated[int | None, Field(ge=1, le=1024)] = None
    """Of sbd's adapter (32). With adamtp, also train a LoRA, which changes the model's output."""


@dataclass(frozen=True)
class Recipe(_Budget, _Network, _Training, _Method):
    def __post_init__(self) -> None:
        if self.minutes is not None and self.steps is not None:
            raise AccelError("give --minutes or --steps, not both")
        if self.training_minutes is not None and (self.minutes or self.steps):
            raise AccelError("give --training-minutes in place of --minutes or --steps")
        if (self.drafts or 0) > 31 or self.window == 1:
            raise AccelError("a drafter has at most 31 drafts, and a window of 0 or at least 2")
        if self.passes is not None:
            limits = {name: kind.MAX_PASSES for name, kind in METHODS.items() if kind.MAX_PASSES}
            limits[SBD] = self.drafts or 31
            if not (most := limits.get(self.method)):
                raise AccelError(f"--passes is for {', '.join(limits)}, not {self.method}")
            if not 1 <= self.passes <= most:
                raise AccelError(f"{self.method} takes 1 to {most} passes, not {self.passes}")
        if (self.causal_editor or self.proposal_mix != "sure") and self.method != "dedit":
            raise AccelError(f"--proposal-mix and --causal-editor are for dedit, not {self.method}")
        for name in _UNUSED.get(self.method, ("lora_rank",)):
            if getattr(self, name) != getattr(Recipe, name):
                raise AccelError(f"--{name.replace('_', '-')} does not apply to {self.method}")
        if self.method == SBD and self.drafts == 1:
            raise AccelError("a block of sbd has at least 2 drafts")
        if self.method == ADAMTP and self.layers and not self.markov:
            raise AccelError("--layers does not apply to adamtp with --no-markov")

    @property
    def seconds(self) -> float:
        if self.training_minutes:
            return 60 * self.training_minutes / (1 - WRITING_SHARE)
        return math.inf if self.steps else 60 * (self.minutes or DEFAULT_MINUTES)

    def training_seconds(self, written: float) -> float:
        """The time left after `written` seconds of generation, with a floor if that overran."""
        if self.training_minutes:
            return 60 * self.training_minutes
        return max(self.seconds - written, self.seconds * WRITING_SHARE)
