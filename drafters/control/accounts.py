"""A time budget for each draft source: the time that it saves, less the time that it takes."""

from dataclasses import dataclass, field

from drafters.control.widths import TRIAL_SHARE

# A source's initial and maximum credit, in forward passes. Savings come in bursts, and a low
# maximum would switch a source off between two of them.
FIRST_CREDIT, MAX_CREDIT = 2, 16
# The passes that a source may spend on prompts before their answers have paid for that.
PROMPT_CREDIT = 32
# A trial is several calls long: the first after a pause has text to catch up on and cold weights.
TRIAL_CALLS = 4
# A call this many times slower than its neighbours is a one-off. A draft model's differ by six.
ONE_OFF_TIMES = 8
# On a GPU, a source may load kernels and capture graphs in several calls in a row.
GPU_ONE_OFFS = 3


@dataclass(eq=False)
class Account:
    """A source is called only while the time that it saves covers the time that it takes.

    A source that saves nothing still earns a small share of the time, so it is retried. A one-off
    call, such as one that reads a prompt, does not stop it: that time is spent either way. On a
    CPU it gets no new row until it has earned those back.

    Attributes:
        grant: initial credit in forward passes, added once a pass has been timed.
    """

    grant: float = 0.0
    is_gpu: bool = False
    _credit: float = 0.0
    _last_seconds: list[float] = field(default_factory=lambda: [0.0])
    _needed: float = 0.0
    _unbooked: float = 0.0
    _owed_passes: float = 0.0

    @property
    def can_pay(self) -> bool:
        return self._credit >= self._needed

    @property
    def can_start(self) -> bool:
        return self.is_gpu or self._owed_passes <= PROMPT_CREDIT

    def charge(self, seconds: float) -> None:
        self._last_seconds = [*self._last_seconds[-GPU_ONE_OFFS if self.is_gpu else -1 :], seconds]
        least = min(self._last_seconds)
        cost = seconds if seconds <= ONE_OFF_TIMES * least else least
        self._credit -= cost
        self._needed = TRIAL_CALLS * cost if self._credit < 0 else 0.0
        self._unbooked += seconds

    def earn(self, saved: float, plain_seconds: float) -> None:
        """Credits one round, which would have taken `plain_seconds` without drafts."""
        income = saved + (self.grant + TRIAL_SHARE) * plain_seconds
        self._credit, self.grant = min(self._credit + income, MAX_CREDIT * plain_seconds), 0.0
        self._needed = 0.0 if self.can_pay else min(self._needed, FIRST_CREDIT * plain_seconds)
        # A stall of any length must not silence a source for good.
        loss = min((self._unbooked - income) / plain_seconds, PROMPT_CREDIT)
        self._owed_passes, self._unbooked = max(0.0, self._owed_passes + loss), 0.0
