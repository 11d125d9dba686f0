"""Writes a packed checkpoint."""

import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from accel import options
from accel.compression.dense_checkpoint import Source
from accel.data import prompts
from accel.errors import AccelError
from accel.hf.loading import load_exact
from accel.io import shards
from accel.io.checkpoint import Checkpoint
from accel.io.json_files import read_json
from accel.io.packing_config import DENSE, HEAD, SHORTLIST, TIED, MatrixConfig, PackingConfig
from accel.options import PackOptions, WeightOptions
from accel.runtime import packed_weights
from accel.utils.progress import Progress
from quant.methods import archead


class Packing:
    """Call `watch` with the dense model if there is a head to pack, and then `write`."""

    def __init__(self, checkpoint: Checkpoint, chosen: PackOptions, progress: Progress) -> None:
        self._source, self._chosen = Source(checkpoint, bool(chosen.weights)), chosen
        if chosen.embedding and not self._source.is_tied:
            raise AccelError(f"embedding applies to tied tables, and {checkpoint.name} has none")
        sizes = (checkpoint.config.vocab_size, checkpoint.model_spec.context)
        self._probe, self._progress = prompts.probe_ids(checkpoint.tokenizer, *sizes), progress
        self._expected: torch.Tensor | None = None
        self._moment = torch.empty(0)
        self._modules: dict[str, MatrixConfig] = {}

    @torch.no_grad()
    def watch(self, model: Any, sequences: Sequence[Sequence[int]]) -> None:
        """Takes the second moment of the head's inputs, and the probe's predictions."""
        self._expected = self._predictions(model)
        self._moment = torch.zeros(2 * [model.lm_head.in_features], dtype=torch.float64)
        for done, ids in enumerate(sequences, 1):
            output = model.base_model(input_ids=torch.tensor([ids], device=model.device))
            states = output.last_hidden_state[0].float()
            self._moment += (states.T @ states).cpu()
            self._progress("Reading the head's inputs", done, len(sequences))
        if not self._moment.isfinite().all():
            raise AccelError("the model's final activations are not finite")

    def write(self, folder: Path, device: Any, dtype: Any) -> dict[str, Any]:
        """Returns what the manifest says of it."""
        source, chosen, base = self._source, self._chosen, self._source.checkpoint
        shards.write(folder, self._tensors())
        description = PackingConfig(
            self._modules,
            base.fingerprint(),
            (chosen.weight_bits or 8) if chosen.weights else None,
            SHORTLIST if self._modules[HEAD].exact else None,
            body=source.body,
        )
        if (generation := base.folder / "generation_config.json").exists():
            shutil.copyfile(generation, folder / generation.name)
        self._write_config(folder, description)
        against = "8 bits" if self._expected is None else "the source"
        description = replace(description, kl=self._measure(folder, device, dtype))
        self._write_config(folder, description)
        description.warn_if_ruined(list(description.kl))
        return {
            "settings": {name: value for name, value in vars(chosen).items() if value},
            "kl_against": against,
            "source_bytes": sum(source.shards.view(name).nbytes for name in source.shards.shapes),
        }

    def _write_config(self, folder: Path, description: PackingConfig) -> None:
        config = read_json(self._source.checkpoint.folder / "config.json")
        # Otherwise a host would put the table in the packed head's place.
        config |= {"tie_word_embeddings": False, "quantization_config": description.as_config()}
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        source, chosen = self._source, self._chosen
        is_shared = source.is_tied and (not chosen.head or chosen.embedding == options.PACKED)
        methods = dict.fromkeys(source.linears if chosen.weights else (), options.RRQ)
        if source.is_tied or chosen.weights:
            methods[source.embedding] = TIED if is_shared else chosen.weights or DENSE
        methods[HEAD] = chosen.head or options.RRQ
        for done, (name, method) in enumerate(methods.items()):
            self._progress("Packing", done, len(methods))
            try:
                self._modules[name], parts = self._pack(name, method)
            except ValueError as error:
                raise AccelError(f"cannot pack {name}: {error}") from error
            yield from ((f"{name}.{suffix}", tensor) for suffix, tensor in parts.items())
        self._progress("Packing", len(methods), len(methods))
        if source.is_tied and not is_shared:
            self._modules[HEAD] = replace(self._modules[HEAD], exact=source.embedding)
        taken = {source.key(f"{name}.weight") for name in methods}
        yield from (
            (name, source.shards.view(name)) for name in source.shards.shapes if name not in taken
        )

    def _pack(self, name: str, method: str) -> tuple[MatrixConfig, dict[str, torch.Tensor]]:
        dense = self._source.matrix(name)
        entry = MatrixConfig(DENSE, len(dense), dense.shape[1])
        if method in (DENSE, TIED):
            return replace(entry, method=method), {"weight": dense} if method == DENSE else {}
        if method == options.RRQ:
            # The tables suffer most from few bits.
            bits = None if name in self._source.linears else 8
            return replace(entry, method=method, bits=bits), packed_weights.rrq_tensors(dense)
        head = archead.Source(lambda rows: dense[rows].float(), entry.outputs, entry.inputs)
        recipe = archead.with_feedback if method == options.ARCHEAD else archead.as_published
        packed = (
            archead.plain_int4(head) if method == options.INT4_HEAD else recipe(head, self._moment)
        )
        grid = packed.grid
        return replace(
            entry, method=method, unit=grid.unit, centre=grid.centre
        ), packed_weights.head_tensors(packed)

    def _measure(self, folder: Path, device: Any, dtype: Any) -> dict[str, float]:
        """This also shows that what was written loads."""
        widths = options.WEIGHT_BITS[::-1] if self._chosen.weights else (None,)
        found: dict[str, float] = {}
        expected = self._expected
        for width in widths:
            packed = Checkpoint(str(folder), folder, chosen=WeightOptions(width))
            actual = self._predictions(load_exact(packed, device, dtype))
            expected = actual if expected is None else expected
            kl = (expected.exp() * (expected - actual)).sum(1).mean().nan_to_num(99, 99)
            found[str(width or "all")] = round(max(0.0, float(kl)), 5)
            self._progress("Probing", len(found), len(widths))
        return found

    @torch.no_grad()
    def _predictions(self, model: Any) -> torch.Tensor:
        logits: torch.Tensor = model(torch.tensor([self._probe], device=model.device)).logits[0]
        return logits.float().log_softmax(1).cpu()
