"""The part of `accel.compress` that makes a policy ready for a bundle."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from accel import options
from accel.data.corpus import record_of, training_sequences
from accel.data.samples import Sample
from accel.errors import AccelError
from accel.eviction import choice, training
from accel.io.checkpoint import Checkpoint
from accel.options import EvictSettings
from accel.utils.progress import Progress
from kvcache.eviction.policy import Policy
from kvcache.eviction.rule import EVICT_EVERY

TRAIN_TOKENS, FEWEST_TOKENS, QUANTILE_TOKENS = 32768, 2048, 4096
SHORTEST_CONTEXT = 8 * EVICT_EVERY


def check_train_tokens(tokens: int | None, evict: object) -> None:
    if tokens is not None and evict not in options.SCORERS:
        raise AccelError("train_tokens applies to a scorer's training; choose one with evict")
    if tokens is not None and (type(tokens) is not int or tokens < FEWEST_TOKENS):
        raise AccelError(f"train_tokens must be {FEWEST_TOKENS} or more, not {tokens!r}")


class Preparation:
    """It refuses what it can before the model is loaded."""

    def __init__(self, settings: EvictSettings, checkpoint: Checkpoint, tokens: int | None) -> None:
        self._checkpoint, self._settings, self._tokens = checkpoint, settings, tokens
        self._policy: Policy | None = None
        length = min(training.QUESTIONED_TOKENS, checkpoint.model_spec.context)
        if settings.evict not in options.SCORERS:
            found = choice.find(settings, checkpoint, None)
            self._settings, self._policy = found.settings, found.policy
        elif length < SHORTEST_CONTEXT:
            raise AccelError(f"a scorer needs a context of {SHORTEST_CONTEXT} tokens to train in")
        elif settings.evict in training.KVPOPS and settings.sinks + settings.recent > length // 2:
            raise AccelError(
                f"{settings.evict} trains on {length} tokens at a time, of which sinks and recent "
                "may take half; give larger ones when you load it"
            )

    @property
    def needs_model(self) -> bool:
        own = self._policy
        return own is None or (own.has_threshold and own.quantiles is None)

    def run(
        self, model: Any, samples: Sequence[Sample], source: str, progress: Progress
    ) -> tuple[dict[str, Any], Policy]:
        """The manifest's part, and the policy."""
        part, policy = {"settings": asdict(self._settings), "training": None}, self._policy
        if policy and not self.needs_model:
            return part, policy
        tokens = QUANTILE_TOKENS if policy else self._tokens or TRAIN_TOKENS
        tokenizer = self._checkpoint.tokenizer
        pieces = training_sequences(model, tokenizer, samples, tokens, progress)
        part["training"] = record_of(pieces, source) | {"is_imported": bool(policy)}
        if policy:
            return part, training.with_quantiles(model, policy, pieces, progress)
        return part, training.train(model, tokenizer, self._settings, pieces, progress)
