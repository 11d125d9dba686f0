"""KVpop (arXiv 2607.05061): each head scores a token by its predicted future attention."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F

from kvcache.calibration.observed import AttentionInputs
from kvcache.eviction.policy import Tokens
from kvcache.eviction.rule import EVICT_EVERY, Rule
from kvcache.eviction.training import future
from kvcache.eviction.training.descent import Weights, descend
from kvcache.eviction.training.spool import spooled
from kvcache.eviction.training.teacher import MAX_EXAMPLE_BYTES, LearnedPolicy, Teacher

# The width of the memory's keys and values, and of the summary that the final layer gets.
CELL = 8
FEATURE_PARTS = (1, CELL, CELL, CELL, CELL, 1, 1)
MEMORY_CHUNK = 64
WIDTH, MIX_WIDTH = 64, 16
EPOCHS, RATE, DECAY = 12, 1e-2, 0.1
# Each token is labelled at a keep fraction from this range, so that one scorer serves any budget.
SHARES = (0.05, 0.4)
# The mean attention of fewer future queries than this is mostly noise.
MIN_QUERIES = 64
SCALE_EXAMPLES = 32
DOCUMENT_TOKENS = 2048


class KVpop(LearnedPolicy):
    """The stateless scorer: two layers on a token's key and value.

    `first` is `[layers, heads, dim + value_dim, width]` and `last` is `[layers, heads, width,
    feature_size]`. Each has a bias whose input axis has size 1.
    """

    def features(self, tokens: Tokens, layers: slice = slice(None)) -> torch.Tensor:
        w = {name: weight[layers] for name, weight in self.weights.items()}
        x = torch.cat((tokens.keys.transpose(1, 2), tokens.values.transpose(1, 2)), -1)
        return F.silu(x @ w["first"] + w["first_bias"]) @ w["last"] + w["last_bias"]

    @classmethod
    def check_trainable(cls, rule: Rule, context: int) -> None:
        super().check_trainable(rule, context)
        if rule.sinks + rule.window > (length := min(DOCUMENT_TOKENS, context)) // 2:
            raise ValueError(
                f"KVpop trains on {length} tokens at a time, of which sinks and recent may take "
                "half; give larger ones when you load it"
            )

    @classmethod
    def train(cls, teacher: Teacher, rule: Rule) -> Self:
        examples, device = _examples(teacher, rule.window), teacher.model.device
        on_step = partial(teacher.progress, "Training the scorer")
        return cls(fit(examples, rule, bool(cls.memory_size), device, on_step).weights)


class DelayedKVpop(KVpop):
    """Also uses an mLSTM memory of later tokens, which a token queries as it leaves the window.

    `mix` is `[layers, heads, 2 * CELL, width]`, and `out` is `[layers, heads, width, 1]`.
    """

    feature_size = sum(FEATURE_PARTS)
    memory_size = CELL * (CELL + 1)

    def score(
        self, features: torch.Tensor, memory: torch.Tensor | None, delay: int
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        alone, summary, queries, *written = features.split(FEATURE_PARTS, -1)
        count = features.shape[2] - delay
        if memory is None:
            memory = features.new_zeros(*features.shape[:2], CELL, CELL + 1)
            _, memory = remember(memory, *(x[:, :, :delay] for x in (queries, *written)))
        read, memory = remember(memory, queries[:, :, :count], *(x[:, :, delay:] for x in written))
        mixed = F.silu(torch.cat((read, summary[:, :, :count]), -1) @ self.weights["mix"])
        return (alone[:, :, :count] + mixed @ self.weights["out"])[..., 0], memory


def remember(
    memory: torch.Tensor,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    input_gates: torch.Tensor,
    forget_gates: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Writes each token and then reads with its query. Returns the readings and the memory.

    Args:
        memory: `[..., CELL, CELL + 1]`. The last column is the normaliser.
        queries, keys, values: `[..., tokens, CELL]`.
        input_gates, forget_gates: logits `[..., tokens, 1]`.
    """
    keys, values = keys * input_gates.sigmoid() / CELL**0.5, F.pad(values, (0, 1), value=1)
    readings = [values[..., :0, :]]
    for start in range(0, keys.shape[-2], MEMORY_CHUNK):
        chunk = (..., slice(start, start + MEMORY_CHUNK), slice(None))
        q, k, v = queries[chunk], keys[chunk], values[chunk]
        kept = F.logsigmoid(forget_gates[chunk]).cumsum(-2)
        within = (q @ k.mT * (kept - kept.mT).clamp(max=0).exp()).tril()
        readings.append(within @ v + kept.exp() * (q @ memory))
        last = kept[..., -1:, :]
        memory = last.exp() * memory + (k * (last - kept).exp()).mT @ v
    read = torch.cat(readings, -2)
    return read[..., :-1] / read[..., -1:].abs().clamp(min=1), memory


class Example(NamedTuple):
    """`keys` and `values`: `[layers, tokens, heads, dim]`. `scores`: `[layers, heads, tokens]`."""

    keys: torch.Tensor
    values: torch.Tensor
    scores: torch.Tensor


def _examples(teacher: Teacher, window: int) -> list[Example]:
    """Each document's keys and values, and the attention that they get after the `window`."""
    model, rng, lengths = teacher.model, random.Random(0), list[int]()
    documents = teacher.recall.with_questions(min(DOCUMENT_TOKENS, model.context))

    def example(layer: int, x: AttentionInputs) -> tuple[torch.Tensor, ...]:
        scores = future.scores(x.queries, x.keys, model.layers[layer].scale, window)
        return x.keys.bfloat16(), x.values.bfloat16(), scores.T

    def measured() -> Iterator[tuple[torch.Tensor, ...]]:
        count = len(documents)
        while len(lengths) < count:
            ids = documents[len(lengths)]
            # The scorer reads keys after RoPE, so it must be trained at every position.
            parts = teacher.collect(ids, example, rng.randint(0, model.context - len(ids)))
            yield parts
            count = min(count, MAX_EXAMPLE_BYTES // (2 * parts[0].nbytes) or 1)
            lengths.append(len(ids))
            teacher.progress("Measuring future attention", len(lengths), count)

    parts = [joined.split(lengths, 1) for joined in spooled(measured())]
    return [Example(k, v, scores.mT) for k, v, scores in zip(*parts, strict=True)]


def cut_offs(priorities: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    """For each token after the first `EVICT_EVERY`, the older one that it must beat to be kept.

    Args:
        priorities: `[..., tokens]`.
        shares: `[tokens]`, the fraction of the older tokens that is kept.

    Returns:
        Indices `[..., tokens - EVICT_EVERY]`.
    """
    rivals = []
    for start in range(EVICT_EVERY, priorities.shape[-1], EVICT_EVERY):
        ranks = (shares[start : start + EVICT_EVERY] * start).long()
        rivals.append(priorities[..., :start].topk(int(ranks.max()) + 1).indices[..., ranks])
    return torch.cat(rivals, -1)


def keep_or_drop_loss(
    predicted: torch.Tensor, wanted: torch.Tensor, rivals: torch.Tensor
) -> torch.Tensor:
    """A logistic loss on priorities `[..., tokens]` and `cut_offs`, class-balanced per head."""
    is_kept = wanted[..., EVICT_EVERY:] > wanted.gather(-1, rivals)
    margins = predicted[..., EVICT_EVERY:] - predicted.gather(-1, rivals)
    share = is_kept.float().mean(-1, keepdim=True).clamp(0.01, 0.99)
    weights = torch.where(is_kept, 1 / share, 1 / (1 - share)) / 2
    return (weights * F.softplus(torch.where(is_kept, -margins, margins))).mean()


def fit(
    examples: Sequence[Example],
    rule: Rule,
    is_delayed: bool,
    device: torch.device,
    on_step: Callable[[int, int], object],
) -> KVpop:
    kind = DelayedKVpop if is_delayed else KVpop
    delay = kind().delay(rule.window)
    few = examples[:SCALE_EXAMPLES]
    sample = torch.cat([torch.cat((x.keys, x.values), -1)[:, rule.sinks :: 16] for x in few], 1)
    sample = sample.to(device).float()
    mean, spread = sample.mean(1, keepdim=True), sample.std(1, keepdim=True).clamp(min=1e-6)

    def target(example: Example) -> tuple[torch.Tensor, torch.Tensor]:
        wanted = example.scores[..., rule.sinks : -rule.window - MIN_QUERIES].to(device)
        shares = torch.empty(wanted.shape[-1], device=device).uniform_(*SHARES)
        return wanted, cut_offs(wanted, shares)

    def loss(weights: Weights, index: int) -> torch.Tensor:
        (wanted, rivals), policy = targets[index], kind(weights)
        span = slice(rule.sinks, rule.sinks + wanted.shape[-1] + delay)
        rows = torch.cat([part[:, span] for part in examples[index][:2]], -1).to(device)
        keys, values = (rows - mean).div_(spread).tensor_split([few[0].keys.shape[-1]], -1)
        predicted, _ = policy.score(policy.features(Tokens(keys, keys, values)), None, delay)
        return keep_or_drop_loss(predicted, wanted, rivals)

    targets = [target(example) for example in examples]
    order = [index for _ in range(EPOCHS) for index in torch.randperm(len(examples)).tolist()]
    layers, _, heads, inputs = sample.shape
    start = _start(layers, heads, inputs, kind.feature_size, rule.window)
    weights = descend(start, loss, order, RATE, DECAY, device, on_step)
    weights["first"] /= spread[:, 0, ..., None]
    weights["first_bias"] -= mean.transpose(1, 2) @ weights["first"]
    return kind(weights).to(torch.device("cpu"))


def _start(layers: int, heads: int, inputs: int, outputs: int, window: int) -> Weights:
    def drawn(rows: int, columns: int) -> torch.Tensor:
        return torch.randn(layers, heads, rows, columns) / rows**0.5 / 2

    weights = {
        "first": drawn(inputs, WIDTH),
        "first_bias": torch.zeros(layers, heads, 1, WIDTH),
        "last": drawn(WIDTH, outputs),
        "last_bias": torch.zeros(layers, heads, 1, outputs),
    }
    weights["last"][..., 0] = 0
    if outputs > 1:
        # The memory starts out by forgetting over about one window.
        weights["last_bias"][..., -1] = torch.tensor(window + 1.0).log()
        weights |= {"mix": drawn(2 * CELL, MIX_WIDTH), "out": drawn(MIX_WIDTH, 1)}
    return weights
