"""The time that a distillation has spent, which a killed run hands on to the next."""

from time import monotonic

import torch

from accel.compression.weights.workspace import Workspace
from accel.runtime import ranks
from accel.utils.progress import Progress

SAVE_SECONDS = 5.0


class OutOfTimeError(Exception):
    """Ends a piece of work early. It never reaches the user."""


class Budget:
    """Each rank has its own, and the first one's is saved.

    Attributes:
        counts: other numbers that must outlast a kill. Only the first rank's are kept.
    """

    def __init__(self, workspace: Workspace, seconds: float, progress: Progress) -> None:
        self._workspace, self.seconds, self._progress = workspace, seconds, progress
        saved = workspace.load("budget") or {}
        self.counts = {name: float(x) for name, x in saved.items()}
        self._saved_at = self.counts.pop("spent", 0.0)
        self._began = monotonic() - self._saved_at

    @property
    def spent(self) -> float:
        return monotonic() - self._began

    def agree(self) -> None:
        """Sets every rank's clock and counts to the first one's."""
        spent, self.counts = ranks.shared((self.spent, self.counts))
        self._began = monotonic() - spent

    def report(self, label: str, share: float = 1.0) -> None:
        """Shows the seconds that are spent, of this share of all."""
        spent, total = self.spent, max(1, round(share * self.seconds))
        self._progress(label, min(int(spent), total), total)
        if spent - self._saved_at >= SAVE_SECONDS:
            self.save()

    def finish(self, label: str, share: float = 1.0) -> None:
        total = max(1, round(share * self.seconds))
        self._progress(label, total, total)

    def check(self, share: float = 1.0) -> None:
        if self.spent > share * self.seconds:
            raise OutOfTimeError

    def save(self) -> None:
        self._saved_at = self.spent
        if not ranks.rank_and_count()[0]:
            counts = self.counts | {"spent": self._saved_at}
            tensors = {name: torch.tensor(x, dtype=torch.float64) for name, x in counts.items()}
            self._workspace.save("budget", tensors)
