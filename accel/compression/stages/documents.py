"""The adapters of Attuner and CoMem, for `documents=`."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field

from accel.compression.stage import Part, Report, Stage, listed
from accel.config.documents import ATTUNER, COMEM, DocumentOptions
from accel.config.schema import NONE
from accel.errors import AccelError, explained

if TYPE_CHECKING:
    import torch

    from accel.compression.documents.students import Adapters
    from accel.compression.job import Job
    from accel.io.bundle import Bundle
    from kvcache.kernels import Decoder

MINUTES, TEXT_TOKENS, LEAST_TEXT_TOKENS = 15.0, 16384, 1024
HELD_OUT_SHARE = 0.125
MATRICES = ("query", "key", "value", "output", "gate", "up", "down")


class StageOptions(DocumentOptions, total=False):
    """Documents."""

    document_minutes: Annotated[float | None, Field(gt=0)]
    """How long the adapters for documents are trained at most (default 15)."""
    document_split: Annotated[int | None, Field(ge=1)]
    """How many layers CoMem runs when it stores a chunk (default: a third of them)."""


def default_split(depth: int) -> int:
    return max(1, depth // 3)


@dataclass(frozen=True, eq=False)
class DocumentsPart(Part):
    """CoMem also runs without `weights`, and then has no `split` of its own."""

    name = "documents"

    method: str
    split: int = 0
    weights: Mapping[str, torch.Tensor] = field(default_factory=dict)
    training: dict[str, Any] | None = None
    is_private: bool = False

    @staticmethod
    def named(adapters: Adapters) -> dict[str, torch.Tensor]:
        """A student's adapters as `weights`."""
        return {
            f"layers.{layer}.{matrix}.{name}": x.detach().cpu().bfloat16().contiguous()
            for (layer, matrix), factors in adapters.items()
            for name, x in zip(("down", "up"), factors, strict=True)
        }

    def adapters(
        self, layer: int, is_reading: bool = False
    ) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """By a `Decoder`'s field: `[rank, inputs]` and `[outputs, rank]`.

        Attuner has one set for reading a document, and one for what follows the documents.
        """
        names = {x: f"layers.{layer}.{'reading_' * is_reading}{x}" for x in MATRICES}
        return {
            matrix: (self.weights[f"{name}.down"], self.weights[f"{name}.up"])
            for matrix, name in names.items()
            if f"{name}.down" in self.weights
        }

    def applied(
        self,
        layer: int,
        decoder: Decoder,
        device: torch.device,
        dtype: torch.dtype,
        is_reading: bool = False,
    ) -> Decoder:
        """The layer with its `adapters`. It shares the model's matrices."""
        from quant.adapted import AdaptedWeight

        with explained(f"the adapters for documents do not fit layer {layer}", ValueError):
            matrices: dict[str, Any] = {
                name: AdaptedWeight(getattr(decoder, name), *(x.to(device, dtype) for x in factors))
                for name, factors in self.adapters(layer, is_reading).items()
            }
        return replace(decoder, **matrices) if matrices else decoder

    @functools.cached_property
    def digest(self) -> str:
        from accel.utils.digests import digest_of

        return digest_of(self.weights[name] for name in sorted(self.weights))

    @classmethod
    def read(cls, entry: dict[str, Any], bundle: Bundle) -> Self:
        from accel.io.scorer_files import check_finite

        method, split, depth = entry["method"], entry["split"], len(bundle.model_spec.layers)
        if method not in (ATTUNER, COMEM):
            raise ValueError(f"its method for documents is {method!r}")
        tensors = bundle.tensors(cls.file(), entry["sha256"]) if "sha256" in entry else {}
        check_finite(tensors)
        part = cls(method, split, tensors, entry.get("training"), bundle.is_private)
        if type(split) is not int or not 0 <= split < depth:
            raise ValueError(f"its split is {split!r}")
        found = (part.adapters(n, role) for n in range(split, depth) for role in (False, True))
        if 2 * sum(map(len, found)) != len(tensors):
            raise ValueError("its adapters for documents do not fit the model's layers")
        return part

    @classmethod
    def find(cls, method: str, bundle: Bundle | None, model_name: str) -> Self:
        if (part := cls.of(bundle)) and part.method == method:
            return part
        if method == COMEM:
            return cls(COMEM)
        raise AccelError(
            "attuner needs trained adapters; make a bundle with: "
            f"accel compress {model_name} -o DIR --documents attuner"
        )

    def entry(self) -> dict[str, Any]:
        parameters = sum(x.numel() for x in self.weights.values())
        own = {"method": self.method, "split": self.split, "parameters": parameters}
        return own | {"training": self.training}

    def tensors(self) -> dict[str, torch.Tensor]:
        return dict(self.weights)

    @staticmethod
    def report(described: dict[str, Any]) -> Report:
        if entry := described[DocumentsPart.name]:
            split = f", from layer {entry['split']} on" if entry["split"] else ""
            yield "Documents", f"{entry['method']}, {entry['parameters']:,} parameters{split}"
            yield "Adapters' training", listed(entry.get("training"))


class DocumentsStage(Stage):
    part, uses_data = DocumentsPart, True

    def __init__(self, options: StageOptions) -> None:
        self.label, self._split = options.get("documents") or NONE, options.get("document_split")
        self._minutes = options.get("document_minutes") or MINUTES
        if "document_minutes" in options and not self.is_asked(options):
            raise AccelError("document_minutes applies to documents='attuner' or 'comem'")
        if self._split and self.label != COMEM:
            raise AccelError("document_split applies to documents='comem'")

    @staticmethod
    def is_asked(options: StageOptions) -> bool:
        return options.get("documents", NONE) != NONE

    def check(self, job: Job) -> None:
        job.check_layers(job.checkpoint.anatomy, f"documents={self.label!r}")
        depth = len(job.checkpoint.model_spec.layers)
        if self.label == COMEM and (split := self._split or default_split(depth)) >= depth:
            raise AccelError(f"a split after {split} layers leaves none of the model's {depth}")

    def run(self, job: Job) -> DocumentsPart:
        import torch

        from accel.compression.documents import students
        from accel.compression.documents.distillation import distil
        from accel.compression.documents.passes import Passes
        from accel.data.document_sets import SetWriter
        from accel.probe.configs import bos_of

        started, seconds = time.perf_counter(), 60 * self._minutes
        # A short run must not go into writing.
        text = job.training_text(int(min(TEXT_TOKENS, max(LEAST_TEXT_TOKENS, 20 * seconds))), True)
        held_out = max(1, int(HELD_OUT_SHARE * len(text)))
        pieces = (text[held_out:] or text, text[:held_out])
        writer, spare = (SetWriter(job.checkpoint.tokenizer, own) for own in pieces)
        passes = Passes(job.host.target(f"documents={self.label!r}"))
        bos, split = bos_of(job.checkpoint.config), 0
        student: students.Student
        with torch.random.fork_rng(()):
            torch.default_generator.manual_seed(0)
            if self.label == ATTUNER:
                student = students.Attuner(passes, bos, job.host.model.num_parameters())
            else:
                split = self._split or default_split(passes.depth)
                student = students.CoMem(passes, bos, split)
        left = seconds - (time.perf_counter() - started)
        student.to(passes.device)
        figures = distil(student, passes, writer, spare, job.host.context, left, job.progress)
        weights = DocumentsPart.named(student.adapters())
        return DocumentsPart(self.label, split, weights, job.manifest_entry(text) | figures)
