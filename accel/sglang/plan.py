"""What the launcher resolves, and passes on to SGLang's other processes in the environment."""

import json
import os
from dataclasses import asdict, dataclass

from pydantic import TypeAdapter

from accel.config.model import Settings
from accel.train.online.job import Job

VARIABLE = "ACCEL_SGLANG_PLAN"


@dataclass(frozen=True)
class Plan:
    """Without `settings`, stock SGLang runs on the portable CPU platform.

    Attributes:
        rendezvous: the start of the name of the file through which ranks meet, on one machine.
        model: the checkpoint's folder, or its hub id if accel reads none of its files.
        bundle: the folder with the transforms, the scorer and the scan's basis.
        weight_dtype: what a CPU stores the weights in.
        drafter: the folder of the block drafter, if there is one at the start.
        aux_layers: the layers whose outputs it reads, or that `learning` will train one for.
    """

    is_cpu: bool
    rendezvous: str | None
    settings: Settings | None = None
    model: str = ""
    bundle: str | None = None
    is_packed: bool = False
    weight_dtype: str = "float32"
    pool_bytes: int | None = None
    drafter: str | None = None
    aux_layers: list[int] | None = None
    learning: Job | None = None

    @property
    def methods(self) -> Settings:
        """The settings, or those with every method off."""
        return self.settings or Settings()

    @property
    def has_own_pool(self) -> bool:
        """A whole, exact cache on a GPU is best left to SGLang's own kernels."""
        own = self.settings
        return bool(own and (self.is_cpu or own.eviction or own.scan or not own.kv.is_exact))

    def encoded(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def is_inherited() -> bool:
        return VARIABLE in os.environ

    @staticmethod
    def inherited() -> "Plan | None":
        text = os.environ.get(VARIABLE)
        return TypeAdapter(Plan).validate_python(json.loads(text)) if text else None
