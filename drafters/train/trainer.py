"""Trains a block drafter."""

import copy
from collections.abc import Sequence

import torch
from torch import nn

from drafters.dflash.network import MLPHead, Network
from drafters.dflash.shape import KV_CONTEXT, Shape, Tables
from drafters.methods.assembly import assemble, method_of
from drafters.train.examples import Example
from drafters.train.loop import Loop, Order, check_examples, endless_pieces, from_first_rank
from drafters.train.losses import SEGMENTS
from drafters.train.scoring import DraftScorer
from drafters.train.segments import jump_for
from drafters.train.step_loss import Objective

SCALE_EXAMPLES = 64
OLD_TOKEN_WEIGHT = 0.05
# With the target's final norm, the first steps would be spent unlearning confident wrong guesses.
FIRST_LOGIT_SPREAD = 1.5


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


class Trainer(Loop):
    """With a process group, each rank gives its own examples.

    Args:
        pieces: how many sequences a step takes its anchors from.
        start: a trained network. Its modules are copied where their names and shapes match.
        order: gives each piece's example and anchors, in place of epochs over `examples`.
    """

    scorer: DraftScorer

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
        order: Order | None = None,
    ) -> None:
        check_examples(examples)
        device, scales = tables.head.data.device, feature_scales(examples)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            self._network = _initial_network(shape, tables, start, scales).to(device)
        scorer = DraftScorer(self._network, tables, scales.to(device))
        if SEGMENTS in loss:
            scorer.jump = from_first_rank(jump_for(examples, shape.drafts + 1))
        self._objective = Objective(scorer, loss, seed)
        parameters = dict(self._network.named_parameters())
        order = order or endless_pieces(examples, seed)
        super().__init__(self._objective, scorer, parameters, rate, pieces, order)

    def use_vocabulary(self, ids: torch.Tensor) -> None:
        """Sets the draft vocabulary to `ids` `[n]`."""
        for scorer in filter(None, (self.scorer, self._objective.frozen)):
            scorer.use_tables(scorer.tables._replace(ids=ids.to(scorer.device)))

    def state(self) -> dict[str, torch.Tensor]:
        frozen = self._objective.frozen
        parts = frozen.named_parameters() if frozen else ()
        return super().state() | {name: parameter.data for name, parameter in parts}

    def trained(self) -> Network:
        """A copy for inference, with the feature scales folded into its weights."""
        network = copy.deepcopy(self._network).requires_grad_(False)
        assert self.scorer.scales is not None
        if network.shape.context != KV_CONTEXT:
            network.fc.weight.mul_(self.scorer.scales)
        if method := method_of(network):
            method.end_training()
        return network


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
    start_heads(network.norm, network.markov_head, tables)
    return network


def start_heads(norm: nn.RMSNorm, markov_head: nn.Module | None, tables: Tables) -> None:
    """Sets the first weights of a drafter's final norm and of its Markov head."""
    sample = torch.arange(0, tables.embedding.outputs, 7, device=tables.head.data.device)
    embedding_size, head_size = (
        float(table.rows(sample[sample < table.outputs]).float().square().mean().sqrt())
        for table in (tables.embedding, tables.head)
    )
    hidden = len(norm.weight)
    norm.weight.fill_(size := FIRST_LOGIT_SPREAD / head_size / hidden**0.5)
    if isinstance(markov_head, MLPHead):
        markov_head.mlp.down_proj.weight.zero_()
        # Embeddings are smaller than the states that they are concatenated with.
        markov_head.norm.weight[hidden:] = size / embedding_size


def feature_scales(examples: Sequence[Example]) -> torch.Tensor:
    """Scales each feature channel to an RMS of 1. Prompts hold the outliers, and are left out."""
    chosen = [example for example in examples if example.anchors][:SCALE_EXAMPLES]
    rows = torch.cat([e.features[e.prompt_length :] for e in chosen]).flatten(1).float()
    return from_first_rank(1 / rows.square().mean(0).sqrt().clamp(min=1e-6))
