"""The trainer's settings, as resolved by the launcher. It imports no torch."""

from dataclasses import dataclass

DEFAULT_SHARE, DEFAULT_GB = 0.25, 2.0
# The share of `nbytes` for recording running requests. The queue to the trainer gets the same.
SERVER_SHARE = 1 / 8
# A request with `custom_params={CONSENT: False}` is never recorded.
CONSENT = "accel_learn"


@dataclass(frozen=True)
class Job:
    """`start` is the folder of the drafter that serves first, if there is one."""

    folder: str
    share: float
    nbytes: int
    device: str
    serving_device: str
    target_name: str
    target_folder: str
    start: str | None

    @property
    def server_bytes(self) -> int:
        return int(SERVER_SHARE * self.nbytes)

    @property
    def replay_bytes(self) -> int:
        return self.nbytes - 2 * self.server_bytes
