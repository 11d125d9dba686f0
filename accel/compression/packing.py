"""Writes a packed checkpoint."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from accel.compression.dense_checkpoint import DenseCheckpoint
from accel.compression.job import Job
from accel.config.weights import WeightSettings
from accel.data import prompts
from accel.errors import AccelError, explained
from accel.io import shards
from accel.io.checkpoint import Checkpoint
from accel.io.json_files import write_json
from accel.io.packing_config import DENSE, HEAD, SHORTLIST, TIED, MatrixConfig, PackingConfig
from accel.probe.configs import text_config
from quant.methods import HEAD_FORMATS, WEIGHT_FORMATS


class Packing:
    """Takes the options of the weights stage. A head needs `measure_source` before `write`."""

    def __init__(
        self,
        job: Job,
        head: str | None = None,
        weights: str | None = None,
        embedding: str | None = None,
        weight_bits: int | None = None,
    ) -> None:
        checkpoint, self._load, self._progress = job.checkpoint, job.load, job.progress
        self._source = DenseCheckpoint(checkpoint, bool(weights))
        if embedding and not self._source.is_tied:
            raise AccelError(f"embedding applies to tied tables, and {checkpoint.name} has none")
        self._head, self._weights, self._drops_table = head, weights, embedding == "packed"
        self._widths = WEIGHT_FORMATS[weights].widths if weights else ()
        self._default_width = weight_bits or max(self._widths, default=None)
        sizes = (text_config(checkpoint.config).vocab_size, checkpoint.model_spec.context)
        self._probe = prompts.probe_ids(checkpoint.tokenizer, *sizes)
        self._expected: torch.Tensor | None = None
        self._moment = torch.empty(0)
        self._modules: dict[str, MatrixConfig] = {}

    @torch.no_grad()
    def measure_source(self, model: Any, sequences: Sequence[Sequence[int]]) -> None:
        """Records the second moment of the head's inputs, and the predictions on the probe."""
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
                self._progress("Reading the head's inputs", done, len(sequences))
        if not self._moment.isfinite().all():
            raise AccelError("the model's final activations are not finite")

    def write(self, folder: Path) -> dict[str, Any]:
        """Writes the checkpoint, and returns its fields for the manifest."""
        source, base = self._source, self._source.checkpoint
        shards.write(folder, self._tensors())
        packing = PackingConfig(
            self._modules,
            base.fingerprint(),
            self._default_width,
            SHORTLIST if self._modules[source.head].exact else None,
            body=source.body,
            head=None if source.head == HEAD else source.head,
        )
        if (generation := base.folder / "generation_config.json").exists():
            shutil.copyfile(generation, folder / generation.name)
        self._write_config(folder, packing)
        against = f"{max(self._widths)} bits" if self._expected is None else "the source"
        packing = replace(packing, kl=self._measure(folder))
        self._write_config(folder, packing)
        packing.warn_if_ruined(list(packing.kl))
        return {
            "kl_against": against,
            "source_bytes": source.nbytes,
        }

    def _write_config(self, folder: Path, packing: PackingConfig) -> None:
        config = self._source.config() | {"quantization_config": packing.as_config()}
        # Otherwise a host would put the table in the packed head's place.
        for part in (config, config.get("text_config") or {}):
            part["tie_word_embeddings"] = False
        write_json(folder / "config.json", config)

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        source = self._source
        is_shared = source.is_tied and (not self._head or self._drops_table)
        methods = dict.fromkeys(source.linears, self._weights) if self._weights else {}
        if self._weights:
            methods |= dict.fromkeys(source.tables, self._weights)
        if source.is_tied or self._weights:
            methods[source.embedding] = TIED if is_shared else self._weights or DENSE
        methods[source.head] = str(self._head or self._weights)
        for done, (name, method) in enumerate(methods.items()):
            self._progress("Packing", done, len(methods))
            with explained(f"cannot pack {name}", ValueError):
                self._modules[name], parts = self._pack(name, method)
            yield from ((f"{name}.{suffix}", tensor) for suffix, tensor in parts.items())
        self._progress("Packing", len(methods), len(methods))
        if source.is_tied and not is_shared:
            self._modules[source.head] = replace(self._modules[source.head], exact=source.embedding)
        yield from source.others(methods)

    def _pack(self, name: str, method: str) -> tuple[MatrixConfig, dict[str, torch.Tensor]]:
        dense = self._source.matrix(name)
        entry = MatrixConfig(DENSE, len(dense), dense.shape[1])
        if method in (DENSE, TIED):
            return replace(entry, method=method), {"weight": dense} if method == DENSE else {}
        kind = WEIGHT_FORMATS.get(method) or HEAD_FORMATS[method]
        tensors, grid = kind().pack(dense, self._moment)
        # The tables suffer most from few bits, so they are always read at full width.
        bits = None if name in self._source.linears else max(kind.widths, default=None)
        unit, centre = (grid.unit, grid.centre) if grid else (None, None)
        return replace(entry, method=method, unit=unit, centre=centre, bits=bits), tensors

    def _measure(self, folder: Path) -> dict[str, float]:
        """The probe's KL at each width. This also checks that the written checkpoint loads."""
        widths = self._widths[::-1] or (None,)
        found: dict[str, float] = {}
        expected = self._expected
        for width in widths:
            packed = Checkpoint(str(folder), folder, chosen=WeightSettings(width))
            actual = self._predictions(self._load(packed).model)
            expected = actual if expected is None else expected
            kl = (expected.exp() * (expected - actual)).sum(1).mean().nan_to_num(99, 99)
            found[str(width or "all")] = round(max(0.0, float(kl)), 5)
            self._progress("Probing", len(found), len(widths))
        return found

    @torch.no_grad()
    def _predictions(self, model: Any) -> torch.Tensor:
        logits: torch.Tensor = model(torch.tensor([self._probe], device=model.device)).logits[0]
        return logits.float().log_softmax(1).cpu()
