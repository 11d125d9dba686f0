"""A time budget for each draft source: the time that it saves, less the time that it takes."""

from dataclasses import dataclass, field

from drafters.control.widths import TRIAL_SHARE

# A source's initial and maximum credit, in forward passes. Savings come in bursts, and a low
# maximum would switch a source off between two of them.
FIRST_CREDIT, MAX_CREDIT = 2, 16
# The most rounds that a row must last before a source in debt takes it. With a longer wait, answers
# would end before the source could show that it pays again.
MAX_WAIT = 32
# A trial is several calls long: the first after a pause has text to catch up on and cold weights.
TRIAL_CALLS = 4
# A call this many times slower than its neighbours is a one-off. A draft model's differ by six.
ONE_OFF_TIMES = 8
# A call is charged at most this many passes, so that a stall does not silence its source for good.
STALL_PASSES = 8
# On a GPU, a source may load kernels and capture graphs in several calls in a row.
GPU_ONE_OFFS = 3


@dataclass(eq=False)
class Account:
    """A source is called only while the time that it saves covers the time that it takes.

    A source that saves nothing still earns a small share of the time, so it is retried. Reading a
    prompt does not stop it, nor does a one-off call: that time is spent either way. It adds to a
    debt instead, which keeps the source from starting on further rows. `charge_in_full` makes no
    such exceptions.

    Attributes:
        grant: initial credit in forward passes, added once a pass has been timed.
    """

    grant: float = 0.0
    is_gpu: bool = False
    _credit: float = 0.0
    _last_seconds: list[float] = field(default_factory=lambda: [0.0])
    _needed: float = 0.0
    # All of the source's time since it last earned, with prompts and one-offs.
    _spent_seconds: float = 0.0
    _debt_passes: float = -MAX_CREDIT

    @property
    def can_pay(self) -> bool:
        return self._credit >= self._needed

    def can_start(self, age: int) -> bool:
        """Whether to read the text of a row that has run for `age` rounds.

        A row waits a round for each pass of debt, so short answers drop out and long ones repay.
        On a GPU reading is cheap, and the debt would be mostly that of loading kernels.
        """
        return self.is_gpu or self._debt_passes <= min(age, MAX_WAIT)

    def charge(self, seconds: float, has_new_rows: bool) -> None:
        if not has_new_rows:
            neighbours = GPU_ONE_OFFS if self.is_gpu else 1
            self._last_seconds = [*self._last_seconds[-neighbours:], seconds]
        least = min(self._last_seconds)
        is_one_off = has_new_rows or seconds > ONE_OFF_TIMES * least
        self._pay(least if is_one_off else seconds, seconds)

    def charge_in_full(self, seconds: float, plain_seconds: float) -> None:
        """For a source that reads no prompt and whose weights are warm, up to `STALL_PASSES`."""
        self._pay(min(seconds, STALL_PASSES * plain_seconds), seconds)

    def _pay(self, cost: float, seconds: float) -> None:
        self._credit -= cost
        self._needed = TRIAL_CALLS * cost if self._credit < 0 else 0.0
        self._spent_seconds += seconds

    def earn(self, saved: float, plain_seconds: float) -> None:
        """Credits one round, which would have taken `plain_seconds` without drafts."""
        income = saved + (self.grant + TRIAL_SHARE) * plain_seconds
        self._credit, self.grant = min(self._credit + income, MAX_CREDIT * plain_seconds), 0.0
        self._needed = 0.0 if self.can_pay else min(self._needed, FIRST_CREDIT * plain_seconds)
        # A stall of any length must not silence a source for good.
        loss = min((self._spent_seconds - income) / plain_seconds, MAX_WAIT)
        self._debt_passes, self._spent_seconds = max(self._debt_passes + loss, -MAX_CREDIT), 0.0
