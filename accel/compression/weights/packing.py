"""The steps from a source to a packed checkpoint: for a head alone, and for all weights."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from accel.compression.job import Job
from accel.compression.weights import scoring, text
from accel.compression.weights.calibration import Calibration, compute_dtype
from accel.compression.weights.dense_checkpoint import DenseCheckpoint
from accel.compression.weights.factoring import Factoring
from accel.compression.weights.recipe import PackedMatrix, Recipe
from accel.compression.weights.widths import Widths
from accel.compression.weights.workspace import Workspace, workspace_for
from accel.compression.weights.writing import write_checkpoint, write_config
from accel.data import prompts
from accel.errors import AccelError
from accel.io.checkpoint import Checkpoint
from accel.io.packing_config import PackingConfig
from accel.probe.configs import text_config
from accel.version import __version__
from quant.methods import INTEGER_FORMATS


class Packing:
    """Checks the source when it is made. `prepare` comes before `write`."""

    def __init__(self, job: Job, recipe: Recipe) -> None:
        self._job, self._recipe, checkpoint = job, recipe, job.checkpoint
        self._source = DenseCheckpoint(checkpoint, bool(recipe.weights or recipe.low_rank))
        if recipe.embedding and not self._source.is_tied:
            raise AccelError(f"embedding applies to tied tables, and {checkpoint.name} has none")
        sizes = (text_config(checkpoint.config).vocab_size, checkpoint.model_spec.context)
        self._probe = torch.tensor([prompts.probe_ids(checkpoint.tokenizer, *sizes)])

    def prepare(self, is_calibrated: bool) -> Sequence[Sequence[int]]:
        """Does the long work, and returns the text that it has calibrated on."""
        raise NotImplementedError

    def _matrix(self, name: str) -> PackedMatrix:
        raise NotImplementedError

    def _scored(self, folder: Path, packing: PackingConfig) -> PackingConfig:
        raise NotImplementedError

    def write(self, folder: Path) -> dict[str, Any]:
        """Writes the checkpoint, and returns its fields for the manifest."""
        return self._finish(folder, self._scored(folder, self._pack(folder)))

    def assist(self) -> None:
        """The part of a rank but the first."""
        raise NotImplementedError

    def _pack(self, folder: Path) -> PackingConfig:
        progress = partial(self._job.progress, "Packing")
        return write_checkpoint(folder, self._source, self._recipe, self._matrix, progress)

    def _finish(self, folder: Path, packing: PackingConfig) -> dict[str, Any]:
        write_config(folder, self._source, packing)
        packing.warn_if_ruined(list(packing.kl))
        return {"kl_against": "the source", "source_bytes": self._source.nbytes}


class HeadPacking(Packing):
    """Loads the model, whose layers another tool may have quantized."""

    @torch.no_grad()
    def prepare(self, is_calibrated: bool) -> Sequence[Sequence[int]]:
        model, sequences = self._job.host.model, self._job.calibration_text if is_calibrated else []
        self._expected = self._predictions(model)
        head = model.get_submodule(self._source.head)
        self._moment = torch.zeros(2 * [head.in_features], dtype=torch.float64)

        def record(module: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
            states = inputs[0][0].float()
            self._moment += (states.T @ states).cpu()
            return inputs[0][:, -1:]

        with head.register_forward_pre_hook(record):
            for done, ids in enumerate(sequences, 1):
                model(input_ids=torch.tensor([ids], device=model.device))
                self._job.progress("Reading the head's inputs", done, len(sequences))
        if not self._moment.isfinite().all():
            raise AccelError("the model's final activations are not finite")
        return sequences

    def _matrix(self, name: str) -> PackedMatrix:
        return self._recipe.pack(self._source, [name], self._moment)[name]

    def _scored(self, folder: Path, packing: PackingConfig) -> PackingConfig:
        self._job.progress("Scoring", 0, 1)
        actual = self._predictions(self._job.load(Checkpoint(str(folder), folder)).model)
        self._job.progress("Scoring", 1, 1)
        return replace(packing, kl={"all": scoring.mean_kl([self._expected], [actual])})

    @torch.no_grad()
    def _predictions(self, model: Any) -> torch.Tensor:
        logits: torch.Tensor = model(self._probe.to(model.device)).logits[0]
        return logits.float().log_softmax(1).cpu()


class LayerPacking(Packing):
    """Never holds the dense model."""

    _workspace: Workspace | None = None

    def __init__(self, job: Job, recipe: Recipe) -> None:
        super().__init__(job, recipe)
        self._factoring = Factoring(self._source, recipe) if recipe.low_rank else None
        is_mixed = recipe.weights in INTEGER_FORMATS and recipe.calibration_tokens != 0
        self._widths = Widths(self._source, recipe) if is_mixed and not recipe.low_rank else None

    def prepare(self, is_calibrated: bool) -> Sequence[Sequence[int]]:
        job, source, recipe = self._job, self._source, self._recipe
        job.unload()
        if not is_calibrated:
            return []
        self._workspace = self._open_workspace()
        tokens = recipe.calibration_tokens or text.default_tokens(source)
        rows, self._probe = text.text_for(job, source, self._workspace, tokens)
        place = (job.device, compute_dtype(job.device))
        if self._widths:
            self._recipe = recipe = self._widths.chosen(rows, self._workspace, place, job.progress)
        if factoring := self._factoring:
            factoring.measure(rows, self._workspace, place, job.progress)
        Calibration(
            source, recipe, rows, self._workspace, job.device, job.progress, factoring
        ).run()
        return list(rows.tolist())

    def _open_workspace(self) -> Workspace:
        job = self._job
        workspace = job.resources.enter_context(workspace_for(job.output, self._key()))
        if any(workspace.folder.iterdir()):
            for done in (0, 1):
                job.progress(f"Resuming from {workspace.folder.parent}", done, 1)
        return workspace

    def _key(self) -> object:
        """What the calibration depends on. A fingerprint would miss most changes of a tensor."""
        checkpoint = self._job.checkpoint
        files = [checkpoint.folder / x for x in ("config.json", *checkpoint.tokenizer_files())]
        files += checkpoint.weight_files()
        stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        return __version__, stamps, replace(self._recipe, weight_bits=None), self._job.samples

    def _matrix(self, name: str) -> PackedMatrix:
        if self._workspace and name in self._workspace:
            return self._workspace.matrix(name)
        return self._recipe.pack(self._source, [name])[name]

    def _scored(self, folder: Path, packing: PackingConfig) -> PackingConfig:
        job = self._job
        return scoring.scored(folder, self._source, packing, self._probe, job.device, job.progress)
