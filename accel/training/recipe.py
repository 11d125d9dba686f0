"""What `accel train-drafter` can be asked for. It imports no torch, so that help is quick."""

import math
from dataclasses import dataclass

from accel.errors import AccelError

METHODS = ("dflash",)
LOSSES = ("ce", "distill", "auf", "distill+auf")
DEFAULT_MINUTES = 30.0
# Of a time budget, writing the answers gets this share.
WRITING_SHARE = 0.45
_LEAST = {"steps": 1, "tokens": 1, "answer_tokens": 2, "layers": 1, "drafts": 1, "batch": 1}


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

    def __post_init__(self) -> None:
        for name, known in (("method", METHODS), ("loss", LOSSES)):
            if (value := getattr(self, name)) not in known:
                raise AccelError(f"unknown {name} {value!r}; choose from {', '.join(known)}")
        if self.minutes is not None and self.steps is not None:
            raise AccelError("give --minutes or --steps, not both")
        for name in ("minutes", "store_gb", "learning_rate"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise AccelError(f"{name} must be a number above 0, not {value}")
        for name, least in (_LEAST | {"window": 0, "vocabulary": 0, "seed": 0}).items():
            if (value := getattr(self, name)) is not None and not least <= value < 2**62:
                raise AccelError(f"{name} must be at least {least}, not {value}")
        if not 0 <= self.built_in <= 1:
            raise AccelError(f"built_in is a share from 0 to 1, not {self.built_in}")
        if (self.drafts or 0) > 31 or self.window == 1:
            raise AccelError("a drafter has at most 31 drafts, and a window of 0 or at least 2")

    @property
    def seconds(self) -> float:
        return math.inf if self.steps else 60 * (self.minutes or DEFAULT_MINUTES)
