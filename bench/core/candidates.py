"""The settings that a benchmark compares: each source with each cache format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import torch

from accel.errors import AccelError
from accel.eviction import choice
from accel.hf.generation import with_plain_generation
from accel.hf.loading import load_located
from accel.io.bundle import Bundle, locate
from accel.io.checkpoint import Checkpoint
from accel.options import (
    EXACT,
    NONE,
    RRQ,
    SCORERS,
    EvictOptions,
    KVOptions,
    ScanOptions,
    WeightOptions,
)
from accel.runtime import scanning
from bench.core.rounding import round_plainly

FLOAT32, BFLOAT16 = "transformers float32", "transformers bfloat16"


@dataclass(frozen=True)
class Candidate:
    """`checkpoint` is the dense model that it is judged against, and `source` what it loads.

    `kv` and `policy` are the parts of its name that a plot groups by.
    """

    name: str
    checkpoint: Checkpoint
    bundle: Bundle | None
    options: KVOptions
    source: Checkpoint
    is_plainly_rounded: bool = False
    evicting: EvictOptions | None = None
    kv: str = EXACT
    policy: str | None = None
    sparse: ScanOptions | None = None

    def load(self) -> Any:
        model = load_located(
            self.source,
            self.bundle,
            self.options,
            "cpu",
            draft=NONE,
            evicting=self.evicting,
            sparse=self.sparse,
        )
        if self.is_plainly_rounded:
            round_plainly(model, self.checkpoint)
        return with_plain_generation(model, self.source.tokenizer)


def load_peer(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """The stock model, which generates with the same settings as a candidate."""
    return with_plain_generation(checkpoint.load_plain(dtype), checkpoint.tokenizer)


class Readings(NamedTuple):
    """The ways in which packed checkpoints are read."""

    weight_bits: Sequence[int] = ()
    shortlists: Sequence[int] = ()
    with_plain_rounding: bool = False


class Evictions(NamedTuple):
    """Each policy is measured at each size. Without any, a bundle evicts as it says itself."""

    policies: Sequence[str] = ()
    keeps: Sequence[float] = ()
    budgets: Sequence[int] = ()

    def ways(self, is_in_bundle: bool) -> list[EvictOptions]:
        sizes = [*((keep, None) for keep in self.keeps), *((None, n) for n in self.budgets)]
        policies: Sequence[str | None] = self.policies or (None if is_in_bundle else NONE,)
        return [
            EvictOptions(policy, *size)
            for policy in policies
            for size in (sizes if sizes and policy != NONE else [(None, None)])
        ]


def candidates(
    sources: Sequence[str],
    formats: Sequence[str],
    shared: KVOptions,
    defaults: Sequence[str],
    readings: Readings = Readings(),  # noqa: B008 (a tuple)
    evictions: Evictions = Evictions(),  # noqa: B008
    scans: Sequence[ScanOptions] = (ScanOptions(),),
) -> list[Candidate]:
    """Without `formats`, a bundle is measured as it is, and a plain model with `defaults`."""
    found: dict[str, Candidate] = {}
    located = {source: locate(source) for source in sources}
    if len({checkpoint.fingerprint() for checkpoint, _ in located.values()}) > 1:
        raise AccelError("the sources must share one base model")
    packed = [own.packing for own, _ in located.values() if own.packing]
    if (readings.weight_bits or readings.with_plain_rounding) and not any(
        p.weight_bits for p in packed
    ):
        raise AccelError("--weight-bits and --plain-rounding need a source with RRQ weights")
    if readings.shortlists and all(own.shortlist is None for own in packed):
        raise AccelError("--shortlist needs a source with a packed head beside its tied table")
    evicts = evictions.policies or any(own and own.eviction for _, own in located.values())
    if (evictions.keeps or evictions.budgets) and not evicts:
        raise AccelError("--keep and --kv-budget apply to eviction; choose a policy with --evict")
    has_subject = packed or evicts or any(own.scan for own in scans)
    dense = _dense(list(located.values()))
    for source, (checkpoint, bundle) in located.items():
        usual = [bundle.settings.kv] if bundle else [EXACT] if has_subject else defaults
        for kv, (own, is_rounded), evicting, sparse in product(
            formats or usual,
            _ways(checkpoint, readings),
            evictions.ways(bool(bundle and bundle.eviction)),
            scans,
        ):
            options = replace(shared, kv=kv, **({"kv_transform": None} if kv == EXACT else {}))
            settings = options.resolve(bundle.settings if bundle else None)
            name = f"accel {settings}" + (f" {own.packing}" if own.packing else "")
            name = name.replace(RRQ, "rounded") if is_rounded else name
            policy = None
            if wanted := choice.resolve(evicting, options, settings, own, bundle):
                eviction = choice.find(wanted, own, bundle).settings
                name, policy = f"{name} {eviction}", eviction.evict
            if scan := sparse.resolve(bundle.scan if bundle else None):
                scanning.check(scan, own.model_spec, wanted)
                name += f" {scan}"
            if name in found and (settings.is_calibrated or own.packing or policy in SCORERS):
                name += f" ({wanted.evict if wanted and wanted.evict != policy else source})"
            labels = (evicting, str(settings), policy, sparse)
            found.setdefault(
                name, Candidate(name, dense, bundle, options, own, is_rounded, *labels)
            )
    return list(found.values())


def _dense(located: Sequence[tuple[Checkpoint, Bundle | None]]) -> Checkpoint:
    for checkpoint, _ in located:
        if not checkpoint.packing:
            return checkpoint
    try:
        return next(bundle for _, bundle in located if bundle).find_base()
    except (AccelError, StopIteration) as error:
        raise AccelError("the model that was packed cannot be found; add it as a source") from error


def _ways(checkpoint: Checkpoint, readings: Readings) -> list[tuple[Checkpoint, bool]]:
    if not (packing := checkpoint.packing):
        return [(checkpoint, False)]
    widths: Sequence[int | None] = readings.weight_bits if packing.weight_bits else ()
    lists: Sequence[int | None] = () if packing.shortlist is None else readings.shortlists
    kinds = (False, True) if packing.weight_bits and readings.with_plain_rounding else (False,)
    ways = product(widths or [None], lists or [None], kinds)
    return [(checkpoint.read_as(WeightOptions(*chosen)), kind) for *chosen, kind in ways]


def check_length(checkpoint: Checkpoint, tokens: int) -> None:
    if tokens > checkpoint.model_spec.context:
        raise AccelError(
            f"the measurement needs {tokens} positions, "
            f"past the model's context of {checkpoint.model_spec.context}"
        )
