"""Resolves the policy and its budget, from what the user and the bundle ask for."""

from dataclasses import dataclass, replace
from pathlib import Path

from accel import options
from accel.errors import AccelError
from accel.io import scorer_files, staging
from accel.io.bundle import Bundle, is_bundle
from accel.io.checkpoint import MANIFEST, Checkpoint
from accel.options import EvictOptions, EvictSettings, KVOptions, KVSettings
from kvcache.eviction.policy import Policy
from kvcache.eviction.rule import Rule


@dataclass(frozen=True)
class Eviction:
    """`is_private` is as the function of that name says of its scorer."""

    settings: EvictSettings
    policy: Policy
    is_private: bool = False

    @property
    def rule(self) -> Rule:
        return rule_of(self.settings)


def rule_of(settings: EvictSettings) -> Rule:
    return Rule(settings.sinks, settings.recent, settings.keep, settings.kv_budget)


def resolve(
    chosen: EvictOptions,
    asked: KVOptions,
    kv: KVSettings,
    checkpoint: Checkpoint,
    opened: Bundle | None = None,
) -> EvictSettings | None:
    """A packed cache's sinks and recent window are also those of eviction."""
    windows = asked if kv.kv == options.EXACT else kv
    settings = chosen.resolve(opened.eviction if opened else None, windows.sinks, windows.recent)
    if settings and None not in checkpoint.model_spec.windows:
        raise AccelError(
            f"evict applies to full attention, and every layer of {checkpoint.name} has a "
            "sliding window"
        )
    return settings


def find(settings: EvictSettings, checkpoint: Checkpoint, opened: Bundle | None) -> Eviction:
    """With the scorer that the settings name: the bundle's own, or one that is stored elsewhere."""
    name = settings.evict
    if name in options.BASELINES:
        policy = scorer_files.POLICIES[name]()
    elif name in options.SCORERS:
        if not (opened and opened.scorer and opened.eviction and opened.eviction.evict == name):
            raise AccelError(
                f"{name} needs a trained scorer; make a bundle with: "
                f"accel compress {checkpoint.name} -o DIR --evict {name}"
            )
        policy = opened.scorer
    elif is_bundle(name):
        name, policy = _of_bundle(Bundle.open(name), checkpoint)
    else:
        name, policy = scorer_files.read_published(name, checkpoint)
    scorer_files.check_fit(policy, checkpoint)
    return Eviction(replace(settings, evict=name), policy, is_private(settings.evict))


def is_private(evict: str | Path | None) -> bool:
    """Whether it names a bundle that only its owner may read, as a copy of its scorer must be."""
    return evict is not None and staging.is_private_file(Path(evict).expanduser() / MANIFEST)


def _of_bundle(other: Bundle, checkpoint: Checkpoint) -> tuple[str, Policy]:
    if not (other.scorer and other.eviction):
        raise AccelError(f"the bundle {other.folder} holds no scorer")
    base = other.manifest["base"]
    if base["fingerprint"] != checkpoint.fingerprint():
        raise AccelError(f"the scorer in {other.folder} was made for another model ({base['id']})")
    return other.eviction.evict, other.scorer
