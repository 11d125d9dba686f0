"""The eviction policy, and the scorer that is trained or copied for it."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field

from accel.compression.stage import Part, Report, Stage, listed
from accel.compression.stages.kv import LENGTHS
from accel.config.eviction import EvictOptions, EvictSettings
from accel.config.model import MethodOptions
from accel.config.schema import NONE, validate
from accel.errors import AccelError
from accel.utils.units import size
from kvcache.eviction.policies import POLICIES

if TYPE_CHECKING:
    import torch

    from accel.compression.job import Job
    from accel.io.bundle import Bundle
    from accel.io.checkpoint import Checkpoint
    from kvcache.eviction.policy import Policy
    from kvcache.eviction.rule import Rule
    from kvcache.eviction.training.teacher import LearnedPolicy

TRAIN_TOKENS, QUANTILE_TOKENS = 32768, 4096


class StageOptions(EvictOptions, total=False):
    """Eviction."""

    train_tokens: Annotated[int | None, Field(ge=2048)]
    """How much text a scorer is trained on (default 32768)."""


def learned(name: object) -> type[LearnedPolicy] | None:
    """The policy of this name, if it needs a trained scorer."""
    from kvcache.eviction.training.teacher import LearnedPolicy

    kind = POLICIES.get(str(name))
    return kind if kind and issubclass(kind, LearnedPolicy) else None


def rule_of(settings: EvictSettings) -> Rule:
    from kvcache.eviction.rule import Rule

    return Rule(settings.sinks, settings.recent, settings.keep, settings.kv_budget)


@dataclass(frozen=True)
class EvictionPart(Part):
    """`settings.evict` is a name in `POLICIES`, and `training` describes the scorer's data."""

    name, file_prefix = "evict", ""

    settings: EvictSettings
    policy: Policy
    training: dict[str, Any] | None = None
    is_private: bool = False

    @property
    def rule(self) -> Rule:
        return rule_of(self.settings)

    @classmethod
    def read(cls, entry: dict[str, Any], bundle: Bundle) -> Self:
        from accel.io.scorer_files import check_finite

        if (name := EvictSettings(**entry["settings"]).evict) not in POLICIES:
            raise ValueError(f"the policy {name!r} may need a newer accel")
        settings = EvictSettings.resolve(validate(MethodOptions, entry["settings"]))
        assert settings
        tensors = bundle.tensors(cls.file(), entry["sha256"]) if learned(name) else {}
        check_finite(tensors)
        policy = POLICIES[name].from_tensors(tensors)
        return cls(settings, policy, entry.get("training"), bundle.is_private)

    @classmethod
    def find(cls, settings: EvictSettings, bundle: Bundle | None, checkpoint: Checkpoint) -> Self:
        """The part to run a model with. Its scorer is the bundle's, or is stored elsewhere."""
        from accel.io import scorer_files
        from accel.io.bundle import Bundle, is_bundle

        if learned(name := settings.evict):
            if not (part := cls.of(bundle)) or part.settings.evict != name:
                raise AccelError(
                    f"{name} needs a trained scorer; make a bundle with: "
                    f"accel compress {checkpoint.name} -o DIR --evict {name}"
                )
        elif name in POLICIES:
            part = cls(settings, POLICIES[name]())
        elif is_bundle(name):
            if not (part := cls.of(other := Bundle.open(name))) or not part.policy.weights:
                raise AccelError(f"the bundle {other.folder} holds no scorer")
            if (base := other.manifest["base"])["fingerprint"] != checkpoint.fingerprint():
                raise AccelError(f"the scorer in {name} was made for another model ({base['id']})")
        else:
            name, policy = scorer_files.read_published(name, checkpoint)
            part = cls(replace(settings, evict=name), policy)
        scorer_files.check_fit(part.policy, checkpoint)
        return replace(part, settings=replace(settings, evict=part.settings.evict))

    def entry(self) -> dict[str, Any]:
        return {"settings": asdict(self.settings), "training": self.training}

    def tensors(self) -> dict[str, torch.Tensor]:
        return self.policy.tensors()

    @classmethod
    def describe(cls, bundle: Bundle) -> dict[str, Any]:
        if not (part := cls.of(bundle)):
            return {"eviction": None}
        lengths = [n for n in LENGTHS if n <= bundle.model_spec.context]
        fields = {
            "settings": {k: v for k, v in asdict(part.settings).items() if v is not None},
            "training": part.training,
            "scorer_bytes": sum(weight.nbytes for weight in part.policy.weights.values()),
            "tokens_held": {n: min(n, part.rule.budget_at(n)) for n in lengths},
        }
        return {"eviction": fields}

    @staticmethod
    def report(described: dict[str, Any]) -> Report:
        if eviction := described["eviction"]:
            held = (f"{kept:,} of {seen:,}" for seen, kept in eviction["tokens_held"].items())
            yield "Eviction", listed(eviction["settings"])
            yield "Scorer", f"{size(eviction['scorer_bytes'])}, shared by all sequences"
            yield "Scorer's training", listed(eviction["training"])
            yield "Tokens in a head", f"about {'; '.join(held)}"


def check_policy(settings: EvictSettings, checkpoint: Checkpoint) -> EvictionPart | None:
    """Checks that the policy fits or can be trained. Returns its part if it needs no training."""
    if not (kind := learned(settings.evict)):
        return EvictionPart.find(settings, None, checkpoint)
    try:
        kind.check_trainable(rule_of(settings), checkpoint.model_spec.context)
    except ValueError as error:
        raise AccelError(str(error)) from error
    return None


class EvictionStage(Stage):
    """Trains a learned policy's scorer, or copies an existing policy."""

    part = EvictionPart

    def __init__(self, options: StageOptions) -> None:
        self.label, self._tokens = str(options.get("evict")), options.get("train_tokens")
        self._learned = learned(self.label)
        self.uses_data = bool(self._learned) or self.label not in POLICIES
        if self._tokens and not self._learned:
            raise AccelError("train_tokens applies to a scorer's training; choose one with evict")

    @staticmethod
    def is_asked(options: StageOptions) -> bool:
        return options.get("evict", NONE) != NONE

    def check(self, job: Job) -> None:
        assert job.settings.eviction
        self._settings = job.settings.eviction
        self._found = check_policy(self._settings, job.checkpoint)

    def run(self, job: Job) -> EvictionPart:
        import torch

        from accel.data.recall import Writer
        from kvcache.eviction.training.teacher import LearnedPolicy, Teacher

        def make_teacher(tokens: int) -> tuple[Teacher, dict[str, Any]]:
            text = job.training_text(tokens)
            writer = Writer(job.checkpoint.tokenizer, text)
            record = job.manifest_entry(text) | {"is_imported": not self._learned}
            return Teacher(job.host, text, writer, job.progress), record

        if self._learned:
            teacher, record = make_teacher(self._tokens or TRAIN_TOKENS)
            with torch.random.fork_rng():
                torch.manual_seed(0)
                trained = self._learned.train(teacher, rule_of(self._settings))
            return EvictionPart(self._settings, trained, record)
        assert self._found
        policy = self._found.policy
        # A published scorer comes without the quantiles that its threshold is taken from.
        if isinstance(policy, LearnedPolicy) and policy.has_threshold and policy.quantiles is None:
            teacher, record = make_teacher(QUANTILE_TOKENS)
            policy = policy.with_quantiles(teacher, teacher.sequences)
            return replace(self._found, policy=policy, training=record)
        return self._found
