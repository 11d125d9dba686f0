"""Runs the frozen model over recall text, and fits a scorer to what its attention does there."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from accel import options
from accel.data.recall import Writer
from accel.eviction.choice import rule_of
from accel.hf.calibrate import attentions_of, observe, output_projection
from accel.options import EvictSettings
from accel.utils.progress import Progress
from kvcache.eviction.policy import Policy, Tokens
from kvcache.eviction.training import future, kvpop, kvzap, kvzip
from kvcache.eviction.training.spool import spooled

REPEATED_TOKENS, QUESTIONED_TOKENS = 768, 2048
# Examples are held in 16 bits on the disk. Past this many bytes, only a share of them is kept.
MOST_BYTES = 4 << 30
QUANTILES = 201
KVPOPS = (options.KVPOP, options.DELAYED_KVPOP)

# Takes a layer's index, and its queries, keys, values and input.
Receiver = Callable[..., tuple[torch.Tensor, ...]]


def train(
    model: Any,
    tokenizer: Any,
    settings: EvictSettings,
    pieces: Sequence[Sequence[int]],
    progress: Progress,
) -> Policy:
    """`pieces` are the token ids of ordinary text."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        writer = Writer(tokenizer, pieces)
        if settings.evict not in KVPOPS:
            policy = _train_kvzap(model, writer, settings.evict == options.KVZAP, progress)
            return with_quantiles(model, policy, pieces[:: max(1, len(pieces) // 16)], progress)
        return _train_kvpop(model, writer, settings, progress)


def with_quantiles(
    model: Any, policy: Policy, sequences: Sequence[Sequence[int]], progress: Progress
) -> Policy:
    placed, scores = policy.to(model.device), []

    def score(place: int, index: int, _: torch.Tensor, *seen: torch.Tensor) -> tuple[torch.Tensor]:
        keys, values, hidden = (part[None].float() for part in seen)
        return (placed.note(Tokens(hidden, keys, values), slice(place, place + 1)),)

    for ids in sequences:
        scores.append(_collect(model, ids, score)[0].flatten())
        progress("Measuring scores", len(scores), len(sequences))
    ranked = torch.cat(scores).sort().values
    places = torch.linspace(0, len(ranked) - 1, QUANTILES, dtype=torch.float64).long()
    return replace(policy, quantiles=ranked[places])


def _train_kvzap(model: Any, writer: Writer, is_deep: bool, progress: Progress) -> Policy:
    model_spec, attentions = model._accel.model_spec, attentions_of(model)
    chats = writer.repeated(min(REPEATED_TOKENS, model_spec.context // 3))
    metrics = [
        kvzip.value_metrics(output_projection(a), model_spec.query_heads) for a in attentions
    ]
    width = 2 * model_spec.windows.count(None) * model.config.hidden_size
    most = MOST_BYTES // (width * len(chats))

    def example(
        first: range, second: range, chosen: torch.Tensor, place: int, index: int, *seen: Any
    ) -> tuple[torch.Tensor, ...]:
        (queries, keys, values, hidden), scale = seen, attentions[index].scaling
        scores = kvzip.scores(queries, keys, values, hidden, scale, metrics[index], first, second)
        return hidden[first.start + chosen].bfloat16(), scores[chosen]

    def examples() -> Iterator[tuple[torch.Tensor, ...]]:
        for done, (ids, first, second) in enumerate(chats, 1):
            chosen = torch.randperm(len(first))[:most]
            yield _collect(model, ids, partial(example, first, second, chosen))
            progress("Scoring by KVzip+", done, len(chats))

    inputs, targets = spooled(examples())
    on_step = partial(progress, "Training the scorer")
    return kvzap.fit(inputs, targets, is_deep, model.device, on_step)


def _train_kvpop(model: Any, writer: Writer, settings: EvictSettings, progress: Progress) -> Policy:
    model_spec, attentions = model._accel.model_spec, attentions_of(model)
    documents = writer.questioned(min(QUESTIONED_TOKENS, model_spec.context))
    width = 4 * model_spec.windows.count(None) * model_spec.kv_heads * model_spec.head_dim
    documents = documents[: max(1, MOST_BYTES // (width * len(documents[0])))]

    def example(place: int, index: int, *seen: torch.Tensor) -> tuple[torch.Tensor, ...]:
        queries, keys, values, _ = seen
        scores = future.scores(queries, keys, attentions[index].scaling, settings.recent)
        return keys.bfloat16(), values.bfloat16(), scores.T

    def measured() -> Iterator[tuple[torch.Tensor, ...]]:
        chance = random.Random(0)
        for done, ids in enumerate(documents, 1):
            # The scorer reads keys after RoPE, so it must meet them at every position.
            yield _collect(model, ids, example, chance.randint(0, model_spec.context - len(ids)))
            progress("Measuring future attention", done, len(documents))

    parts = (own.split(list(map(len, documents)), 1) for own in spooled(measured()))
    examples = [kvpop.Example(k, v, scores.mT) for k, v, scores in zip(*parts, strict=True)]
    is_delayed = settings.evict == options.DELAYED_KVPOP
    on_step = partial(progress, "Training the scorer")
    return kvpop.fit(examples, rule_of(settings), is_delayed, model.device, on_step)


def _collect(
    model: Any, ids: Sequence[int], receiver: Receiver, start: int = 0
) -> tuple[torch.Tensor, ...]:
    """What `receiver` makes of each layer that evicts, stacked on the host."""
    windows = model._accel.model_spec.windows
    results: list[list[torch.Tensor]] = []

    def observer(index: int, *seen: torch.Tensor) -> None:
        if windows[index] is None:
            results.append([part.cpu() for part in receiver(len(results), index, *seen)])

    observe(model, ids, observer, start)
    return tuple(map(torch.stack, zip(*results, strict=True)))
