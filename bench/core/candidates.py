"""The settings that a benchmark compares: each source with each cache format."""

import gc
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch

from accel.compression.stages.eviction import EvictionPart
from accel.config.kv import EXACT
from accel.config.model import LoadOptions
from accel.config.schema import NONE, validate
from accel.errors import AccelError
from accel.hf import loading
from accel.hf.generation import with_plain_generation
from accel.io.bundle import Bundle
from accel.io.checkpoint import Checkpoint
from accel.resolve import Parts, locate, resolve
from accel.runtime.checks import check_settings
from bench.core.rounding import round_plainly

FLOAT32, BFLOAT16 = "transformers float32", "transformers bfloat16"


@dataclass(frozen=True)
class Candidate:
    """`source` is the checkpoint to load, and `checkpoint` the dense model to compare it with.

    Plots group candidates by `kv` and `policy`.
    """

    name: str
    checkpoint: Checkpoint
    bundle: Bundle | None
    options: LoadOptions
    source: Checkpoint
    is_plainly_rounded: bool = False
    kv: str = EXACT
    policy: str | None = None

    def load(self) -> Any:
        # A model refers to itself, so the ones before would stay until Python next collects.
        gc.collect()
        options: LoadOptions = {**self.options, "device": "cpu", "draft": NONE}
        model = loading.load(self.source, self.bundle, options)
        if self.is_plainly_rounded:
            round_plainly(model, self.checkpoint)
        return with_plain_generation(model, self.source.tokenizer)


def load_peer(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """The plain transformers model, with the same generation settings as a candidate."""
    return with_plain_generation(checkpoint.load_plain(dtype), checkpoint.tokenizer)


def rrq_bits(checkpoint: Checkpoint) -> int:
    """0 without RRQ weights."""
    return (checkpoint.packing.weight_bits or 0) if checkpoint.packing else 0


def candidates(
    sources: Sequence[str],
    given: Mapping[str, Any],
    defaults: Sequence[str] = (),
    with_plain_rounding: bool = False,
) -> list[Candidate]:
    """A candidate for each combination of the load options in `given`. Any may be a list.

    Without `kv`, a bundle is measured as it is, and a plain model in the `defaults` formats.
    """
    lists = {
        name: list(value) if isinstance(value, list | tuple) else [value]
        for name, value in given.items()
        if value not in (None, [], ())
    }
    located = {source: locate(source) for source in sources}
    if len({checkpoint.fingerprint() for checkpoint, _ in located.values()}) > 1:
        raise AccelError("the sources must share one base model")
    packed = [checkpoint.packing for checkpoint, _ in located.values() if checkpoint.packing]
    if ("weight_bits" in lists or with_plain_rounding) and not any(p.weight_bits for p in packed):
        raise AccelError("--weight-bits and --plain-rounding need a source with RRQ weights")
    if "shortlist" in lists and all(packing.shortlist is None for packing in packed):
        raise AccelError("--shortlist needs a source with a packed head beside its tied table")
    evicts = "evict" in lists or any(EvictionPart.of(bundle) for _, bundle in located.values())
    if lists.keys() & {"keep", "kv_budget"} and not evicts:
        raise AccelError("--keep and --kv-budget apply to eviction; choose a policy with --evict")

    found: dict[str, Candidate] = {}
    dense, has_subject = _dense(list(located.values())), packed or evicts or "scan" in lists
    for source, (checkpoint, bundle) in located.items():
        usual = [resolve({}, bundle).kv.kv] if bundle else [EXACT] if has_subject else defaults
        roundings = (False, True) if with_plain_rounding and rrq_bits(checkpoint) else (False,)
        for options in _combinations({"kv": usual} | lists, checkpoint, bundle):
            settings = resolve(options, bundle)
            variant = checkpoint.read_as(settings.weights)
            check_settings(settings, variant.model_spec)
            eviction = (part := Parts.find(settings, bundle, variant).eviction) and part.settings
            words = ("accel", settings.kv, variant.packing, eviction, settings.scan)
            policy = eviction.evict if eviction else None
            is_fitted = (
                settings.kv.is_calibrated or variant.packing or (part and part.policy.weights)
            )
            for is_rounded in roundings:
                name = " ".join(str(word) for word in words if word)
                name = name.replace("rrq", "rounded") if is_rounded else name
                if name in found and is_fitted:
                    scorer = settings.eviction.evict if settings.eviction else None
                    name += f" ({scorer if scorer != policy else source})"
                kv = str(settings.kv)
                candidate = Candidate(name, dense, bundle, options, variant, is_rounded, kv, policy)
                found.setdefault(name, candidate)
    return list(found.values())


def _combinations(
    lists: Mapping[str, Sequence[Any]], checkpoint: Checkpoint, bundle: Bundle | None
) -> Iterator[LoadOptions]:
    """Drops the options that do not apply to a combination. `keep` and `kv_budget` are one axis."""
    packing, seen = checkpoint.packing, []
    order = dict.fromkeys(("kv", "weight_bits", "shortlist", "evict", "keep", "scan", *lists))
    axes = {name: [{name: value} for value in lists.get(name, ())] for name in order}
    axes["keep"] += axes.pop("kv_budget", [])
    for chosen in product(*filter(None, axes.values())):
        options = dict(ChainMap(*chosen))
        evicts = options.get("evict", EvictionPart.of(bundle) or NONE) != NONE
        applies = {
            "kv_transform": options["kv"] != EXACT,
            "weight_bits": packing and packing.weight_bits,
            "shortlist": packing and packing.shortlist is not None,
            **dict.fromkeys(("keep", "kv_budget"), evicts),
            **{name: options.get("scan") != NONE for name in options if name.startswith("scan_")},
        }
        options = {name: value for name, value in options.items() if applies.get(name, True)}
        if options not in seen:
            seen.append(options)
            yield validate(LoadOptions, options)


def _dense(located: Sequence[tuple[Checkpoint, Bundle | None]]) -> Checkpoint:
    for checkpoint, _ in located:
        if not checkpoint.packing:
            return checkpoint
    try:
        return next(bundle for _, bundle in located if bundle).find_base()
    except (AccelError, StopIteration) as error:
        raise AccelError("the model that was packed cannot be found; add it as a source") from error


def check_length(checkpoint: Checkpoint, tokens: int) -> None:
    if tokens > checkpoint.model_spec.context:
        raise AccelError(
            f"the measurement needs {tokens} positions, "
            f"past the model's context of {checkpoint.model_spec.context}"
        )
