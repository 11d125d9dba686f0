"""What the stages of one `compress` share. The model and its text are made on first use."""

import functools
import gc
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from accel.config.model import Settings
from accel.data import corpus
from accel.data.samples import Sample
from accel.io.checkpoint import Checkpoint
from accel.probe.anatomy import Anatomy
from accel.runtime.observed import HostModel
from accel.utils.progress import Progress


@dataclass
class Job:
    """`samples` is the user's data, which `source` names in the manifest.

    `load` loads any checkpoint on accel's kernels, with an exact cache, and `load_writer` with a
    packed one. `check_layers` refuses a feature for a model whose layers it cannot run itself.
    What a stage puts in `resources` lasts until the bundle is in `output`.
    """

    checkpoint: Checkpoint
    settings: Settings
    samples: Sequence[Sample]
    source: str
    load: Callable[[Checkpoint], HostModel]
    progress: Progress
    output: Path
    device: torch.device
    load_writer: Callable[[Checkpoint], Any]
    check_layers: Callable[[Anatomy, str], None]
    resources: ExitStack = field(default_factory=ExitStack)

    @functools.cached_property
    def host(self) -> HostModel:
        """The loaded model. `host.model` is the transformers model."""
        return self.load(self.checkpoint)

    @property
    def is_loaded(self) -> bool:
        return "host" in vars(self)

    def unload(self) -> None:
        vars(self).pop("host", None)
        gc.collect()

    @functools.cached_property
    def calibration_text(self) -> list[list[int]]:
        """About 8,000 tokens, which all stages calibrate on."""
        return corpus.calibration_sequences(*self._writer(), self.progress)

    def training_text(self, tokens: int, is_varied: bool = False) -> list[list[int]]:
        model, tokenizer, samples, context = self._writer()
        return corpus.training_sequences(
            lambda: model, tokenizer, samples, context, tokens, self.progress, is_varied
        )

    def manifest_entry(self, text: Sequence[Sequence[int]]) -> dict[str, Any]:
        """The manifest's record of a calibration or training text."""
        return corpus.manifest_entry(text, self.source)

    def _writer(self) -> tuple[Any, Any, Sequence[Sample], int]:
        return self.host.model, self.checkpoint.tokenizer, self.samples, self.host.context
