"""The resolved options, which the launcher passes to other processes in the environment."""

import functools
import json
import os
from dataclasses import asdict, dataclass

from pydantic import TypeAdapter

from accel.config.model import Settings
from accel.probe.model_spec import ModelSpec
from accel.train.online.job import Job

VARIABLE = "ACCEL_SGLANG_PLAN"


@dataclass(frozen=True)
class SelfDrafting:
    """What the scheduler must know of a model that drafts for itself.

    Attributes:
        model, folder, revision: as in the model's `Checkpoint`.
        reads_final: whether its drafter reads the hidden state after the final norm.
        row_bytes: what that holds for each request.
    """

    model: str
    folder: str
    revision: str | None
    reads_final: bool
    borrows_pages: bool
    row_bytes: int


@dataclass(frozen=True)
class DocumentPlan:
    folder: str
    gb: float | None
    separator: str


@dataclass(frozen=True)
class Plan:
    """Without `settings`, stock SGLang runs on the portable CPU platform.

    Attributes:
        rendezvous: the path prefix of the file store that the ranks of a single machine use.
        model: the checkpoint's folder, or its hub id if accel reads none of its files.
        bundle: the folder with the transforms, the scorer and the scan's basis.
        weight_dtype: the weights' storage dtype on a CPU.
        drafter: the folder of the block drafter, if there is one at the start.
        draft_model: the spec of the smaller model that drafts, if one does.
        aux_layers: the layers whose hidden states the drafter reads, or will once it is learnt.
        model_spec: what the probe found in transformers' model, if transformers has one.
        probed: the model, its revision and the overrides of its config, if its keys are as
            that probe saw them.
        has_windows: whether any layer may have a sliding window.
        algorithm: SGLang's own speculative algorithm, in capitals, if the user asks for one.
        draft_requests: the most requests that draft at once, if the user says.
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
    model_spec: ModelSpec | None = None
    probed: tuple[str, str | None, str] | None = None
    has_windows: bool = False
    algorithm: str | None = None
    has_lora: bool = False
    draft_requests: int | None = None
    draft_model: ModelSpec | None = None
    self_drafting: SelfDrafting | None = None
    documents: DocumentPlan | None = None

    @property
    def methods(self) -> Settings:
        """The settings, or those with every method off."""
        return self.settings or Settings()

    @property
    def has_own_pool(self) -> bool:
        """On a GPU, an exact cache without eviction or a scan is left to SGLang's kernels."""
        methods = self.methods
        changes_cache = methods.eviction or methods.scan or not methods.kv.is_exact
        is_lent = self.self_drafting and self.self_drafting.borrows_pages
        return bool(self.settings and (self.is_cpu or changes_cache or is_lent or self.documents))

    @property
    def captures_hidden(self) -> bool:
        return bool(self.aux_layers or (self.self_drafting and self.self_drafting.reads_final))

    def encoded(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def is_inherited() -> bool:
        return VARIABLE in os.environ

    @staticmethod
    def inherited() -> "Plan | None":
        text = os.environ.get(VARIABLE)
        return _decoded(text) if text else None


@functools.lru_cache(1)
def _decoded(text: str) -> Plan:
    return TypeAdapter(Plan).validate_python(json.loads(text))
