"""What `accel train-drafter` can be asked for. It imports no torch, so that help is quick."""

import math
from dataclasses import dataclass

from accel.errors import AccelError

METHODS = ("dflash", "xpress", "dspine", "dedit", "flashmap")
CONTEXTS = ("hidden", "kv", "hybrid")
PROPOSAL_MIXES = ("sure", "unsure", "none")
LOSSES = ("ce", "distill", "auf", "distill+auf")
DEFAULT_MINUTES = 30.0
# Of a time budget, writing the answers gets this share.
WRITING_SHARE = 0.45
_LEAST = {"steps": 1, "tokens": 1, "answer_tokens": 2, "layers": 1, "drafts": 1, "batch": 1}
_FROM_ZERO = ("window", "vocabulary", "seed", "answer_seed")
_MOST_PASSES = {"xpress": 31, "dedit": 31, "flashmap": 2}


@dataclass(frozen=True)
class Recipe:
    """None leaves the choice to the device or the budget. `accel train-drafter --help` has all."""

    method: str = METHODS[0]
    minutes: float | None = None
    steps: int | None = None
    tokens: int | None = None
    answer_tokens: int = 256
    built_in: float = 0.0
    store_gb: float = 8.0
    layers: int | None = None
    drafts: int | None = None
    window: int = 512
    markov: bool = True
    vocabulary: int | None = None
    loss: str = "distill"
    learning_rate: float | None = None
    batch: int | None = None
    seed: int = 0
    answer_seed: int | None = None
    training_minutes: float | None = None
    init: str | None = None
    draft_context: str = CONTEXTS[0]
    passes: int | None = None
    proposal_mix: str = PROPOSAL_MIXES[0]
    causal_editor: bool = False

    def __post_init__(self) -> None:
        choices = {"draft_context": CONTEXTS, "proposal_mix": PROPOSAL_MIXES}
        for name, known in ({"method": METHODS, "loss": LOSSES} | choices).items():
            if (value := getattr(self, name)) not in known:
                raise AccelError(f"unknown {name} {value!r}; choose from {', '.join(known)}")
        if self.minutes is not None and self.steps is not None:
            raise AccelError("give --minutes or --steps, not both")
        if self.training_minutes is not None and (self.minutes or self.steps):
            raise AccelError("give --training-minutes in place of --minutes or --steps")
        for name in ("minutes", "training_minutes", "store_gb", "learning_rate"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise AccelError(f"{name} must be a number above 0, not {value}")
        for name, least in (_LEAST | dict.fromkeys(_FROM_ZERO, 0)).items():
            if (value := getattr(self, name)) is not None and not least <= value < 2**62:
                raise AccelError(f"{name} must be at least {least}, not {value}")
        if not 0 <= self.built_in <= 1:
            raise AccelError(f"built_in is a share from 0 to 1, not {self.built_in}")
        if (self.drafts or 0) > 31 or self.window == 1:
            raise AccelError("a drafter has at most 31 drafts, and a window of 0 or at least 2")
        if self.passes is not None:
            if not (most := _MOST_PASSES.get(self.method)):
                raise AccelError(f"--passes is for {', '.join(_MOST_PASSES)}, not {self.method}")
            if not 1 <= self.passes <= most:
                raise AccelError(f"{self.method} takes 1 to {most} passes, not {self.passes}")
        is_editing = self.causal_editor or self.proposal_mix != PROPOSAL_MIXES[0]
        if is_editing and self.method != "dedit":
            raise AccelError(f"--proposal-mix and --causal-editor are for dedit, not {self.method}")

    @property
    def seconds(self) -> float:
        if self.training_minutes:
            return 60 * self.training_minutes / (1 - WRITING_SHARE)
        return math.inf if self.steps else 60 * (self.minutes or DEFAULT_MINUTES)

    def training_seconds(self, written: float) -> float:
        """What the writing has left, and a fair share even if that took too long."""
        if self.training_minutes:
            return 60 * self.training_minutes
        return max(self.seconds - written, self.seconds * WRITING_SHARE)
