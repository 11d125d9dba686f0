"""A time budget for each draft source: the time that it saves, less the time that it takes."""

from dataclasses import dataclass, field

from drafters.control.widths import TRIAL_SHARE

# A source's initial and maximum credit, in forward passes. Savings come in bursts, and a low
# maximum would switch a source off between two of them.
FIRST_CREDIT, MAX_CREDIT = 2, 16
# A trial is several calls long: the first after a pause has text to catch up on and cold weights.
TRIAL_CALLS = 4
# A call this many times slower than its neighbours is a one-off. A draft model's differ by six.
ONE_OFF_TIMES = 8


@dataclass(eq=False)
class Account:
    """A source is called only while the time that it saves covers the time that it takes.

    A source that saves nothing still earns a small share of the time, so it is retried.

    Attributes:
        grant: initial credit in forward passes, added once a pass has been timed.
        one_offs: how many slow calls in a row are ignored, such as one that reads the prompt.
    """

    grant: float = 0.0
    one_offs: int = 1
    _credit: float = 0.0
    _last_seconds: list[float] = field(default_factory=lambda: [0.0])
    _needed: float = 0.0

    @property
    def can_pay(self) -> bool:
        return self._credit >= self._needed

    def charge(self, seconds: float) -> None:
        self._last_seconds = [*self._last_seconds[-self.one_offs :], seconds]
        least = min(self._last_seconds)
        cost = seconds if seconds <= ONE_OFF_TIMES * least else least
        self._credit -= cost
        self._needed = TRIAL_CALLS * cost if self._credit < 0 else 0.0

    def earn(self, saved: float, plain_seconds: float) -> None:
        """Credits one round, which would have taken `plain_seconds` without drafts."""
        income = saved + (self.grant + TRIAL_SHARE) * plain_seconds
        self._credit, self.grant = min(self._credit + income, MAX_CREDIT * plain_seconds), 0.0
        self._needed = 0.0 if self.can_pay else min(self._needed, FIRST_CREDIT * plain_seconds)
