"""The settings that a benchmark compares: each source with each cache format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from accel.bundle import Bundle, locate
from accel.checkpoint import Checkpoint
from accel.errors import AccelError
from accel.loading import load_located
from accel.options import EXACT, KVOptions


@dataclass(frozen=True)
class Candidate:
    name: str
    checkpoint: Checkpoint
    bundle: Bundle | None
    options: KVOptions

    def load(self) -> Any:
        return load_located(self.checkpoint, self.bundle, self.options, "cpu")


def candidates(
    sources: Sequence[str], formats: Sequence[str], shared: KVOptions, defaults: Sequence[str]
) -> list[Candidate]:
    """Without `formats`, a bundle is measured as it is, and a plain model with `defaults`."""
    found: dict[str, Candidate] = {}
    located = {source: locate(source) for source in sources}
    if len({checkpoint.fingerprint() for checkpoint, _ in located.values()}) > 1:
        raise AccelError("the sources must share one base model")
    for source, (checkpoint, bundle) in located.items():
        for kv in formats or ([bundle.settings.kv] if bundle else defaults):
            options = KVOptions(EXACT) if kv == EXACT else replace(shared, kv=kv)
            settings = options.settle(bundle.settings if bundle else None)
            name = f"accel {settings}"
            if name in found and settings.is_calibrated:
                name += f" ({source})"
            found.setdefault(name, Candidate(name, checkpoint, bundle, options))
    return list(found.values())


def check_length(checkpoint: Checkpoint, tokens: int) -> None:
    if tokens > checkpoint.geometry.context:
        raise AccelError(
            f"the measurement needs {tokens} positions, "
            f"past the model's context of {checkpoint.geometry.context}"
        )
