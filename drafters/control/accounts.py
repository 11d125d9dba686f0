"""Weighs the time that a source of drafts takes against the time that it saves."""

from dataclasses import dataclass

from drafters.control.widths import TRIAL_SHARE

# In passes: the time that a source starts with, and the most that it can save up. Savings come in
# bursts, and a source that could keep only a little would be silenced between two of them.
FIRST_CREDIT, MOST_CREDIT = 2, 16
# After a pause, an ask has text to catch up on and cold weights. So a trial is a run of asks.
TRIAL_ASKS = 4


@dataclass
class Account:
    """A source is asked only while the time that it saves covers the time that it takes.

    One that saves nothing still earns a small share of the time, to show that it has improved.

    Attributes:
        grant: passes of credit, which are added once a pass has been timed.
    """

    grant: float = 0.0
    _credit: float = 0.0
    _last_seconds: float = 0.0
    _needed: float = 0.0

    @property
    def can_pay(self) -> bool:
        return self._credit >= self._needed

    def charge(self, seconds: float) -> None:
        # A cost counts once it repeats: reading the prompt, or a pause, says nothing of the next.
        cost, self._last_seconds = min(seconds, self._last_seconds), seconds
        self._credit -= cost
        self._needed = TRIAL_ASKS * cost if self._credit < 0 else 0.0

    def earn(self, saved: float, plain_seconds: float) -> None:
        """After each round, which would have taken `plain_seconds` without drafts."""
        income = saved + (self.grant + TRIAL_SHARE) * plain_seconds
        self._credit, self.grant = min(self._credit + income, MOST_CREDIT * plain_seconds), 0.0
        self._needed = 0.0 if self.can_pay else min(self._needed, FIRST_CREDIT * plain_seconds)
