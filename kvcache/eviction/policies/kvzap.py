"""KVzap (arXiv 2601.07891): a small model of each layer's input predicts its KVzip+ scores."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Self

import torch
import torch.nn.functional as F

from kvcache.calibration.observed import AttentionInputs
from kvcache.eviction.policy import Tokens
from kvcache.eviction.rule import Rule
from kvcache.eviction.training import kvzip
from kvcache.eviction.training.descent import Weights, descend
from kvcache.eviction.training.spool import spooled
from kvcache.eviction.training.teacher import MAX_EXAMPLE_BYTES, LearnedPolicy, Teacher

# As published: the ridge penalty, and the hidden size over the MLP's width.
RIDGE, NARROWING = 1.0, 8
EPOCHS, BATCH, RATE, DECAY = 8, 256, 3e-3, 0.1
REPEATED_TOKENS = 768


class KVzap(LearnedPolicy):
    """A linear layer, `last`, optionally preceded by `first` and a GELU.

    `first` is `[layers, 1, width, hidden]` and `last` is `[layers, heads, width or hidden]`. Each
    has a bias without its last axis.
    """

    has_threshold = is_deep = True

    def features(self, tokens: Tokens, layers: slice = slice(None)) -> torch.Tensor:
        weights, x = {name: w[layers] for name, w in self.weights.items()}, tokens.hidden
        if "first" in weights:
            x = F.gelu(torch.baddbmm(weights["first_bias"], x, weights["first"][:, 0].mT))
        return torch.baddbmm(weights["last_bias"][..., None], weights["last"], x.mT)[..., None]

    @classmethod
    def train(cls, teacher: Teacher, rule: Rule) -> Self:
        on_step = partial(teacher.progress, "Training the scorer")
        inputs, targets = spooled(_examples(teacher))
        fitted = fit(inputs, targets, cls.is_deep, teacher.model.device, on_step)
        sample = teacher.sequences[:: max(1, len(teacher.sequences) // 16)]
        return cls(fitted.weights).with_quantiles(teacher, sample)

    @classmethod
    def from_published(cls, tensors: Mapping[str, torch.Tensor], layers: Sequence[int]) -> Self:
        """Loads these layers from one of NVIDIA's checkpoints."""

        def stacked(name: str) -> torch.Tensor:
            return torch.stack([tensors[f"layers.{i}.{name}"].float() for i in layers])

        if "layers.0.weight" in tensors:
            return cls({"last": stacked("weight"), "last_bias": stacked("bias")})
        first = {"first": stacked("0.weight")[:, None], "first_bias": stacked("0.bias")[:, None]}
        return cls(first | {"last": stacked("2.weight"), "last_bias": stacked("2.bias")})


class LinearKVzap(KVzap):
    is_deep = False


def _examples(teacher: Teacher) -> Iterator[tuple[torch.Tensor, ...]]:
    """For each chat that repeats a text, that text's hidden states and KVzip+ scores."""
    model = teacher.model
    chats = teacher.recall.repeated(min(REPEATED_TOKENS, model.context // 3))
    hidden = model.layers[teacher.layers[0]].input_size
    most = MAX_EXAMPLE_BYTES // (2 * len(teacher.layers) * hidden * len(chats))

    @cache
    def metrics(layer: int, query_heads: int) -> torch.Tensor:
        return kvzip.value_metrics(model.output_weight(layer), query_heads)

    def example(
        first: range, second: range, chosen: torch.Tensor, layer: int, x: AttentionInputs
    ) -> tuple[torch.Tensor, ...]:
        metric = metrics(layer, x.queries.shape[1])
        scores = kvzip.scores(
            *x, model.layers[layer].scale, metric.to(x.values.device), first, second
        )
        return x.hidden[first.start + chosen].bfloat16(), scores[chosen]

    for done, (ids, first, second) in enumerate(chats, 1):
        chosen = torch.randperm(len(first))[:most]
        yield teacher.collect(ids, partial(example, first, second, chosen))
        teacher.progress("Scoring by KVzip+", done, len(chats))


def fit(
    inputs: torch.Tensor,
    targets: torch.Tensor,
    is_deep: bool,
    device: torch.device,
    on_step: Callable[[int, int], object],
) -> KVzap:
    """`inputs` is `[layers, tokens, hidden]`, and `targets` `[layers, tokens, heads]`."""
    if not is_deep:
        return _fit_linear(inputs, targets, device)
    (layers, count, hidden), heads = inputs.shape, targets.shape[2]
    sample = inputs[:, torch.randperm(count)[:2048]].to(device).float()
    # A few channels are far larger than the rest, and would dominate training.
    mean, spread = sample.mean(1, keepdim=True), sample.std(1, keepdim=True).clamp(min=1e-6)
    width = max(8, hidden // NARROWING)
    start = {
        "first": torch.randn(layers, 1, width, hidden) / hidden**0.5 / 2,
        "first_bias": torch.zeros(layers, 1, width),
        "last": torch.zeros(layers, heads, width),
        "last_bias": targets.mean(1),
    }

    def loss(weights: Weights, chosen: torch.Tensor) -> torch.Tensor:
        x = (inputs[:, chosen].to(device) - mean).div_(spread)
        guess = KVzap(weights).features(Tokens(x, x, x))[..., 0]
        return F.mse_loss(guess, targets[:, chosen].mT.to(device))

    batches = [part for _ in range(EPOCHS) for part in torch.randperm(count).split(BATCH)]
    weights = descend(start, loss, batches, RATE, DECAY, device, on_step)
    weights["first"] /= spread[:, None]
    weights["first_bias"] -= (weights["first"] * mean[:, None]).sum(-1)
    return KVzap(weights).to(torch.device("cpu"))


def _fit_linear(inputs: torch.Tensor, targets: torch.Tensor, device: torch.device) -> KVzap:
    solutions = []
    for layer in zip(inputs, targets, strict=True):
        x, y = (part.to(device, torch.float32, copy=True) for part in layer)
        mean = x.mean(0)
        x -= mean
        moment = (x.T @ x).double() + RIDGE * torch.eye(len(mean), device=device)
        weight = torch.linalg.solve(moment, (x.T @ (y - y.mean(0))).double()).T.float()
        solutions.append((weight.cpu(), (y.mean(0) - weight @ mean).cpu()))
    last, bias = map(torch.stack, zip(*solutions, strict=True))
    return KVzap({"last": last, "last_bias": bias})
