"""`accel.compress`."""

import gc
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from accel import options
from accel.compression.packing import Packing
from accel.data import prompts
from accel.data.corpus import calibration_sequences, record_of
from accel.data.samples import read_samples
from accel.errors import AccelError, first_line, warn
from accel.eviction import choice, preparation
from accel.eviction.preparation import Preparation
from accel.hf import calibrate
from accel.hf.generation import with_plain_generation
from accel.hf.loading import load_exact, with_cpu_as_default
from accel.io import bundle
from accel.io.checkpoint import Checkpoint
from accel.options import EvictOptions, KVOptions, PackOptions, ScanOptions
from accel.runtime import kv_specs, scanning
from accel.utils.progress import Progress, silent
from kvcache.calibration import oscar
from kvcache.quantization.basis import Basis, Transform


@with_cpu_as_default
def compress(
    model: str | Path,
    output: str | Path,
    *,
    kv: str | None = None,
    kv_transform: str | None = None,
    sinks: int | None = None,
    recent: int | None = None,
    evict: str | Path | None = None,
    keep: float | None = None,
    kv_budget: int | None = None,
    train_tokens: int | None = None,
    scan: str | None = None,
    scan_bits: int | None = None,
    scan_keys: int | None = None,
    scan_from: int | None = None,
    head: str | None = None,
    weights: str | None = None,
    embedding: str | None = None,
    weight_bits: int | None = None,
    data: str | Path | None = None,
    rotations: str | Path | None = None,
    overwrite: bool = False,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    progress: Progress = silent,
) -> Path:
    """Packs a model's KV cache, head or weights, and writes a bundle that `accel.load` opens.

    Args:
        model: a hub id or a checkpoint folder.
        output: the bundle's folder, which appears only once it is complete.
        kv: "int4" by default, and "exact" if anything else is asked for.
        kv_transform: "balanced" by default, and "hadamard" for `kv="kv4-rl"`.
        evict: "kvzap", "kvzap-linear", "kvpop" or "kvpop-delayed" train a scorer. "window" and
            "key-norm" need none, and a scorer's folder or hub id is copied into the bundle.
        train_tokens: how much text a scorer is trained on.
        scan: "fathom" stores a basis for the scan, which otherwise each sequence finds itself.
        head: "archead", or for comparison "archead-published" or "int4".
        weights: "rrq". With this or a head, the bundle is a whole checkpoint.
        embedding: whether a packed head's tied table stays ("dense", the default), or lookups
            read the head ("packed").
        weight_bits: the width at which RRQ loads by default. All four are stored.
        data: text to calibrate and train on. Without it, the model writes its own.
        rotations: a folder with OSCAR's two rotation files, to import and not to calibrate.
        overwrite: whether an existing bundle may be replaced.
        progress: called with a label, the steps done and the steps in all.

    The other arguments are those of `accel.load`.
    """
    packed = PackOptions(head, weights, embedding, weight_bits)
    is_whole = bool(head or weights)
    evicting = EvictOptions(evict, keep, kv_budget)
    evicts = evict not in (None, options.NONE)
    sparse = ScanOptions(scan, scan_bits, scan_keys, scan_from).resolve(None)
    has_more = is_whole or evicts or sparse
    kv = (options.EXACT if has_more else "int4") if kv is None else kv
    default = options.OSCAR if rotations else options.BALANCED
    asked = KVOptions(kv, kv_transform, sinks, recent)
    settings = asked.resolve(transform=default)
    if settings.kv == options.EXACT and not has_more:
        raise AccelError("kv='exact' compresses nothing, and needs no bundle")
    if rotations and settings.kv_transform != options.OSCAR:
        raise AccelError(f"rotations are OSCAR's, and do not go with {settings}")
    needs_text = packed.is_calibrated or sparse or (settings.is_calibrated and not rotations)
    preparation.check_train_tokens(train_tokens, evict)
    if data and not needs_text and (not evicts or evict in options.BASELINES):
        what = weights or head or (evict if evicts else settings)
        subject = "imported rotations need" if rotations else f"{what} needs"
        raise AccelError(f"data would go unused: {subject} no calibration")
    if bundle.is_compressed(model):
        raise AccelError(f"{model} is already a bundle; compress its base model")
    folder = Path(output).expanduser().resolve()
    bundle.check_destination(folder, overwrite)
    samples = read_samples(data) if data else []
    checkpoint = Checkpoint.find(model)
    if checkpoint.packing:
        raise AccelError(f"{model} is already compressed; compress its base model")
    if bundle.is_bundle(checkpoint.folder):
        warn(f"the settings that {model} was saved with are not taken over; give them as options")
    kv_specs.warn_if_poor(settings)
    wanted = choice.resolve(evicting, asked, settings, checkpoint)
    if sparse:
        scanning.check(sparse, checkpoint.model_spec, wanted)
    scorer = Preparation(wanted, checkpoint, train_tokens) if wanted else None
    packing = Packing(checkpoint, packed, progress) if is_whole else None
    imported = _import_rotations(Path(rotations).expanduser(), checkpoint) if rotations else None

    tokenizer = checkpoint.require_tokenizer() if samples else checkpoint.tokenizer
    needs_model = head or sparse or settings.is_calibrated or (scorer and scorer.needs_model)
    loaded = None
    if needs_model:
        loaded = with_plain_generation(load_exact(checkpoint, device, dtype), tokenizer)
    source = Path(data).resolve().name if data else "the model's own text"
    context, sequences, text = checkpoint.model_spec.context, [], None
    if needs_text:
        sequences = calibration_sequences(loaded, tokenizer, samples, context, progress)
        text = record_of(sequences, source)
    transforms: list[Transform] = []
    record: dict[str, Any] | None = None
    if imported:
        bases, record = imported
        probe = prompts.probe_ids(
            tokenizer, checkpoint.config.get_text_config().vocab_size, context
        )
        transforms = calibrate.with_sensitivity(loaded, bases, [probe])
    elif text and settings.is_calibrated:
        transforms = calibrate.fit(loaded, settings.kv_transform, sequences, progress)
        is_averaged = settings.kv_transform == options.BALANCED
        record = text | {"positions": context if is_averaged else max(map(len, sequences))}
    if packing and loaded is not None:
        packing.watch(loaded, sequences if packed.is_calibrated else [])
    eviction = scorer.run(loaded, samples, source, progress) if scorer else None
    scanned = None
    if sparse and text:
        part = {"settings": asdict(sparse), "calibration": text | {"positions": context}}
        scanned = part, calibrate.key_bases(loaded, sequences, progress)
    # Packing reads the files, and its probe loads the result.
    del loaded
    gc.collect()

    def pack(stage: Path) -> dict[str, Any]:
        calibration = {"calibration": text if packed.is_calibrated else None}
        return packing.write(stage, device, dtype) | calibration if packing else {}

    bundle.write(
        folder,
        checkpoint,
        settings,
        transforms,
        record,
        pack if packing else None,
        overwrite,
        eviction,
        scanned,
        is_private=bool(data) or choice.is_private(evict),
    )
    return folder


def _import_rotations(
    folder: Path, base: Checkpoint
) -> tuple[list[tuple[Basis, Basis]], dict[str, Any]]:
    model_spec, sides, names = base.model_spec, [], []
    for pattern in ("k_rotation*.pt", "v_rotation*.pt"):
        paths = list(folder.glob(pattern))
        if len(paths) != 1:
            raise AccelError(f"{folder} must hold one {pattern} file, and has {len(paths)}")
        try:
            content = torch.load(paths[0], map_location="cpu", weights_only=True)
        except Exception as error:  # unpickling fails in many ways
            raise AccelError(
                f"cannot read {paths[0]} as plain tensors: {first_line(error)}"
            ) from error
        try:
            sides.append(
                oscar.bases_from_file(
                    content, model_spec.layers, model_spec.kv_heads, model_spec.head_dim
                )
            )
        except ValueError as error:
            raise AccelError(f"cannot use {paths[0]}: {error}") from error
        names.append(paths[0].name)
    return list(zip(*sides, strict=True)), {"source": f"imported from {' and '.join(names)}"}
