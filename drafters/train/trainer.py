"""The training loop. Each step depends only on the seed, the examples and the steps before it."""

import copy
import itertools
import math
import random
from array import array
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from drafters.dflash.network import MLPHead, Network
from drafters.dflash.shape import KV_CONTEXT, Shape, Tables
from drafters.methods.assembly import assemble, method_of
from drafters.train.blocks import AnchorSet
from drafters.train.examples import Example
from drafters.train.optimizer import Soap
from drafters.train.scoring import DraftScorer
from drafters.train.step_loss import Objective

PIECE_ANCHORS = 48
WARM_UP = 0.02
SCALE_EXAMPLES = 64
OLD_TOKEN_WEIGHT = 0.05
# With the target's final norm, the first steps would be spent unlearning confident wrong guesses.
FIRST_LOGIT_SPREAD = 1.5

T = TypeVar("T")


def from_first_rank(value: T) -> T:
    box = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(box)
    return box[0]


def frequent_tokens(
    examples: Sequence[Example], count: int, vocabulary: int, old: torch.Tensor | None = None
) -> torch.Tensor:
    """The `[count]` ids that the teacher gives the most weight, sorted by id.

    The ids `old` `[n]` get a small bonus, so that a little text does not displace them.
    """
    weights = torch.zeros(vocabulary, dtype=torch.float64)
    if old is not None:
        weights[old.cpu()] = OLD_TOKEN_WEIGHT
    for example in examples:
        chances = example.teacher_logits.double().softmax(1)
        weights.index_add_(0, example.teacher_ids.flatten(), chances.flatten())
    return weights.argsort(descending=True, stable=True)[:count].sort().values


class Trainer:
    """With a process group, each rank gives its own examples.

    Args:
        pieces: how many sequences a step takes its anchors from.
        start: a trained network. Its modules are copied where their names and shapes match.
        order: gives each piece's example and anchors, in place of epochs over `examples`.
    """

    def __init__(
        self,
        shape: Shape,
        tables: Tables,
        examples: Sequence[Example],
        loss: str,
        rate: float,
        pieces: int,
        seed: int,
        start: Network | None = None,
        order: Iterator[tuple[Example, list[int]]] | None = None,
    ) -> None:
        if not any(example.anchors for example in examples):
            raise ValueError("there is nothing to learn from: every answer ended at once")
        self.steps = 0
        self._rate, self._pieces = rate, pieces
        device, scales = tables.head.data.device, from_first_rank(_scales(examples))
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            self._network = _initial_network(shape, tables, start, scales).to(device)
        self.scorer = DraftScorer(self._network, tables, scales.to(device))
        self._objective = Objective(self.scorer, loss, seed)
        self._model: nn.Module = self._objective
        if dist.is_initialized():
            self._model = nn.parallel.DistributedDataParallel(self._model, broadcast_buffers=False)
        self._optimizer = Soap(dict(self._network.named_parameters()))
        self._order = order or _endless_pieces(examples, seed)

    def step(self, progress: float, pace: float | None = None) -> float:
        """Returns the loss.

        Args:
            progress: the share of the budget that is spent.
            pace: the learning rate's factor. By default it warms up and decays with `progress`.
        """
        self.steps += 1
        pieces = [
            AnchorSet(example, torch.tensor(anchors))
            for example, anchors in itertools.islice(self._order, self._pieces)
        ]
        device = self.scorer.device
        autocast = partial(
            torch.autocast, device.type, torch.bfloat16, _multiplies_bfloat16(device)
        )
        with autocast():
            loss = self._model(pieces, self.steps, progress)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self._network.parameters(), 1.0)
        # The step's one wait for a GPU. The update then runs while the host prepares the next step.
        value, size = torch.stack((loss.detach().float(), norm)).tolist()
        if not math.isfinite(size):
            raise ValueError(f"step {self.steps} gave no finite gradient; lower the learning rate")
        if pace is None:
            pace = min(1, max(progress / WARM_UP, self.steps / 1000)) * (1 - progress)
        with autocast(cache_enabled=False):
            self._optimizer.step(self.steps, self._rate * pace)
        return float(value)

    def close(self) -> None:
        """Frees DDP, which must not outlive the process group.

        As the group's last owner, it would hold the GIL while it waits for Gloo's threads,
        which need the GIL to free their tensors.
        """
        self._model = self._objective

    def use_vocabulary(self, ids: torch.Tensor) -> None:
        """Sets the draft vocabulary to `ids` `[n]`."""
        for scorer in filter(None, (self.scorer, self._objective.frozen)):
            scorer.use_tables(scorer.tables._replace(ids=ids.to(scorer.device)))

    def state(self) -> dict[str, torch.Tensor]:
        frozen = self._objective.frozen
        parts = [*self._network.named_parameters(), *(frozen.named_parameters() if frozen else ())]
        return {name: parameter.data for name, parameter in parts} | self._optimizer.state

    def resume(self, state: dict[str, torch.Tensor], steps: int) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
        self.steps = steps
        self._order = itertools.islice(self._order, steps * self._pieces, None)

    def trained(self) -> Network:
        """A copy for inference, with the feature scales folded into its weights."""
        network = copy.deepcopy(self._network).requires_grad_(False)
        assert self.scorer.scales is not None
        if network.shape.context != KV_CONTEXT:
            network.fc.weight.mul_(self.scorer.scales)
        if method := method_of(network):
            method.end_training()
        return network


def _multiplies_bfloat16(device: torch.device) -> bool:
    """Other CPUs only emulate it, more slowly than they multiply float32."""
    return device.type == "cuda" or (device.type == "cpu" and torch.cpu._is_avx512_bf16_supported())


@torch.no_grad()
def _initial_network(
    shape: Shape, tables: Tables, start: Network | None, scales: torch.Tensor
) -> Network:
    network, copied = _fresh(shape, tables), set()
    trained = dict(start.named_children()) if start else {}
    for name, part in network.named_children():
        if name in trained and _sizes(part) == _sizes(trained[name]):
            part.load_state_dict(trained[name].state_dict())
            copied.add(name)
    if "fc" in copied:
        network.fc.weight.div_(scales)
    if method := method_of(network):
        method.begin_training(tables, is_fresh=method.PREFIX not in copied)
    return network


def _sizes(part: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in part.state_dict().items()}


def _fresh(shape: Shape, tables: Tables) -> Network:
    network = assemble(shape)
    sample = torch.arange(0, shape.vocabulary, 7, device=tables.head.data.device)
    embedding_size, head_size = (
        float(table.rows(sample[sample < table.outputs]).float().square().mean().sqrt())
        for table in (tables.embedding, tables.head)
    )
    network.norm.weight.fill_(size := FIRST_LOGIT_SPREAD / head_size / shape.hidden**0.5)
    if isinstance(head := network.markov_head, MLPHead):
        head.mlp.down_proj.weight.zero_()
        # Embeddings are smaller than the states that they are concatenated with.
        head.norm.weight[shape.hidden :] = size / embedding_size
    return network


def _scales(examples: Sequence[Example]) -> torch.Tensor:
    """Scales each feature channel to an RMS of 1. Prompts hold the outliers, and are left out."""
    chosen = [example for example in examples if example.anchors][:SCALE_EXAMPLES]
    rows = torch.cat([e.features[e.prompt_length :] for e in chosen]).flatten(1).float()
    return 1 / rows.square().mean(0).sqrt().clamp(min=1e-6)


def _endless_pieces(examples: Sequence[Example], seed: int) -> Iterator[tuple[Example, Any]]:
    """Every anchor comes once in each epoch."""
    rng = random.Random(seed)
    while True:
        pieces = []
        for example in examples:
            # In a list, each anchor of the epoch would take ten times the memory.
            anchors = array("i", rng.sample(example.anchors, len(example.anchors)))
            count = -(-len(anchors) // PIECE_ANCHORS)
            pieces += [(example, anchors[first::count]) for first in range(count)]
        rng.shuffle(pieces)
        yield from ((example, list(anchors)) for example, anchors in pieces)
