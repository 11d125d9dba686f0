"""What the launcher resolves, and passes on to SGLang's other processes in the environment."""

import json
import os
from dataclasses import asdict, dataclass

from accel.options import EXACT, EvictSettings, KVSettings, ScanSettings
from accel.train.online.job import Job

VARIABLE = "ACCEL_SGLANG_PLAN"


@dataclass(frozen=True)
class Plan:
    """Without `settings`, stock SGLang runs on the portable CPU platform.

    Attributes:
        rendezvous: the start of the name of the file through which ranks meet, on one machine.
        bundle: the folder with the transforms, if they are calibrated.
        drafter: the folder of the block drafter, if there is one at the start.
        taps: the layers whose outputs it reads, or those that `learning` will train one for.
        weight_dtype: what a CPU stores the weights in.
        packed: the folder of a packed checkpoint, which is read with `weight_bits` and `shortlist`.
        parts: the bundle that may hold a scorer for the folder `model`, or the scan's basis.
    """

    is_cpu: bool
    rendezvous: str | None
    settings: KVSettings | None = None
    bundle: str | None = None
    draft: str | None = None
    drafter: str | None = None
    pool_bytes: int | None = None
    weight_dtype: str = "float32"
    packed: str | None = None
    weight_bits: int | None = None
    shortlist: int | None = None
    eviction: EvictSettings | None = None
    parts: str | None = None
    model: str | None = None
    scan: ScanSettings | None = None
    aux_layers: list[int] | None = None
    learning: Job | None = None

    @property
    def has_own_pool(self) -> bool:
        """A whole, exact cache on a GPU is best left to SGLang's own kernels."""
        is_needed = self.is_cpu or bool(self.eviction or self.scan)
        return self.settings is not None and (is_needed or self.settings.kv != EXACT)

    def encoded(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def is_inherited() -> bool:
        return VARIABLE in os.environ

    @classmethod
    def inherited(cls) -> "Plan | None":
        if not (text := os.environ.get(VARIABLE)):
            return None
        fields = json.loads(text)
        kinds = {"settings": KVSettings, "eviction": EvictSettings, "scan": ScanSettings}
        for name, kind in (kinds | {"learning": Job}).items():
            fields[name] = fields.get(name) and kind(**fields[name])
        return cls(**fields)
