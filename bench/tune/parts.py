"""Calibrates and packs once, and then loads or writes any mix of those parts."""

import json
import shutil
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import accel
from accel import resolve
from accel.compression.parts import open_bundle, write_bundle
from accel.compression.stages.draft import DraftPart
from accel.compression.stages.eviction import EvictionPart
from accel.compression.stages.weights import WeightsPart
from accel.compression.weights.dense_checkpoint import DenseCheckpoint
from accel.compression.weights.text import default_tokens
from accel.config.kv import EXACT
from accel.config.model import LoadOptions
from accel.config.scan import ScanSettings
from accel.config.schema import NONE
from accel.config.weights import WeightSettings
from accel.errors import AccelError
from accel.hf import loading
from accel.hf.generation import with_plain_generation
from accel.io.bundle import Bundle
from accel.io.checkpoint import MODEL_FILES, Checkpoint
from accel.io.json_files import read_json
from accel.runtime import kv_specs, scanning
from accel.utils.progress import Progress
from bench.core import devices
from bench.tune.mixes import ARCHEAD, FATHOM, FORMATS, KEEPS, RRQ, WIDTHS, Mix
from kvcache.quantization.codecs import exact_format
from kvcache.store import held_bytes

# If the head is a smaller share of the weights, packing it gains too little to measure.
HEAD_SHARE = 0.1
# The weights are calibrated twice, with a packed head and without, so on less text than usual.
MOST_TOKENS = 8192


class Parts:
    """The parts are fitted to text that the model generates, so all user data is held out.

    Attributes:
        weights: the ways to pack the weights, each from the most bits to the fewest.
        left_out: the reason for each part that could not be made.
    """

    def __init__(
        self, base: Checkpoint, context: int, folder: Path, device: torch.device, progress: Progress
    ) -> None:
        self.base, self.context, self.device = base, context, device
        self._folder, self._progress = folder, progress
        self.left_out: list[str] = []
        self._scorer: Bundle | None = None
        has_rrq = self._can_pack(with_layers=True)
        rrq = RRQ if has_rrq else None
        has_head = self._head_share() >= HEAD_SHARE and (has_rrq or self._can_pack(False))
        tokens = min(default_tokens(DenseCheckpoint(base, True)), MOST_TOKENS) if has_rrq else None
        layers = {"weights": rrq, "calibration_tokens": tokens}
        self._calibrated = self._compress(
            "calibrated",
            kv="int4",
            scan=FATHOM if self.scan_pays(EXACT) else None,
            **({"head": ARCHEAD, **layers} if has_head else {}),
        )
        self._packed = {False: self._compress("rrq", **layers)} if has_rrq else {}
        self._packed |= {True: self._calibrated} if has_head else {}
        widths = WIDTHS if has_rrq else (None,)
        self.weights = [[Mix(bits, head) for bits in widths] for head in self._packed]

    def add_eviction(self, policy: str) -> None:
        """Trains a scorer, if the policy has one that is not yet stored anywhere."""
        self._scorer = self._compress("scorer", evict=policy)

    def scan_pays(self, kv: str) -> bool:
        model_spec = self.base.model_spec
        if scanning.unsupported_reason(model_spec):
            return False
        start = scanning.start_length(ScanSettings(), model_spec, kv == EXACT, self.device)
        return start < self.context

    def all_mixes(self) -> list[Mix]:
        keeps = (None, *KEEPS) if self._scorer else (None,)
        mixes = [
            replace(weights, kv=kv, keep=keep)
            for ladder in ([Mix()], *self.weights)
            for weights in ladder
            for kv in (EXACT, *FORMATS)
            for keep in keeps
        ]
        scans = [replace(m, scans=True) for m in mixes if not m.keep and self.scan_pays(m.kv)]
        return mixes + scans

    def load(self, mix: Mix) -> Any:
        devices.free_memory(self.device)
        model = loading.load(self._checkpoint(mix), self._calibrated, self._options(mix))
        return with_plain_generation(model, self.base.tokenizer)

    def cache_bytes(self, mix: Mix, dtype: torch.dtype) -> int:
        """An estimate. Eviction features and the scan's bit planes are counted only in a trial."""
        model_spec, tokens = self.base.model_spec, self.context
        specs = kv_specs.exact_specs(model_spec, exact_format(dtype))
        parts = self._parts(mix)
        if mix.kv != EXACT:
            specs = kv_specs.packed_specs(
                model_spec, parts.kv.settings, parts.kv.transforms, parts.moves_tokens
            )
        held_tokens = parts.eviction.rule.peak_tokens(tokens) if parts.eviction else tokens
        return held_bytes(specs, held_tokens)

    def write(self, mix: Mix, draft: str | None, folder: Path, overwrite: bool) -> None:
        parts = replace(self._parts(mix), draft=DraftPart(draft) if draft else None).storable()
        if mix.weights != Mix():
            parts.append(WeightsPart({}, partial(self._copy_weights, mix)))
        write_bundle(folder, self.base, parts, overwrite)

    def _compress(self, name: str, **wanted: Any) -> Bundle:
        devices.free_memory(self.device)
        with warnings.catch_warnings():
            # The search never chooses the widths that this warns about.
            warnings.filterwarnings("ignore", ".* ruins this model")
            model, folder = self.base.name, self._folder / name
            accel.compress(model, folder, device=self.device, progress=self._progress, **wanted)
        return open_bundle(folder)

    def _can_pack(self, with_layers: bool) -> bool:
        try:
            DenseCheckpoint(self.base, with_layers)
        except AccelError as refusal:
            self.left_out.append(str(refusal))
            return False
        return True

    def _head_share(self) -> float:
        config = self.base.config.get_text_config()
        stored = sum(path.stat().st_size for path in self.base.weight_files())
        return float(2 * config.vocab_size * config.hidden_size / stored)

    def _options(self, mix: Mix) -> LoadOptions:
        options: LoadOptions = {"kv": mix.kv, "weight_bits": mix.weight_bits, "device": self.device}
        if mix.keep and self._scorer and (part := EvictionPart.of(self._scorer)):
            policy = str(self._scorer.folder) if part.policy.weights else part.settings.evict
            options |= {"evict": policy, "keep": mix.keep}
        return options | {"scan": FATHOM if mix.scans else NONE}

    def _parts(self, mix: Mix) -> resolve.Parts:
        settings = resolve.resolve(self._options(mix), self._calibrated)
        return resolve.Parts.find(settings, self._calibrated, self.base)

    def _checkpoint(self, mix: Mix) -> Checkpoint:
        if mix.weights == Mix():
            return self.base
        packed = Checkpoint.find(self._packed[mix.has_packed_head].folder)
        return packed.read_as(WeightSettings(mix.weight_bits))

    def _copy_weights(self, mix: Mix, stage: Path) -> dict[str, Any]:
        """Returns the weights' manifest entry. The mix's width becomes the default."""
        source = self._checkpoint(mix)
        assert source.packing
        for path in (path for name in MODEL_FILES for path in source.folder.glob(name)):
            shutil.copyfile(path, stage / path.name)
        config = read_json(source.folder / "config.json")
        config["quantization_config"] = source.packing.as_config()
        (stage / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        part: dict[str, Any] = self._packed[mix.has_packed_head].manifest["parts"]["packed"]
        width = {"weight_bits": mix.weight_bits} if mix.weight_bits else {}
        return part | {"settings": part["settings"] | width}
