"""The two ways of reading documents apart, each with the adapter that it trains."""

import itertools
from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import nn

from accel.compression.documents.passes import Passes, Tokens
from accel.data.document_sets import DocumentSet, Question
from drafters.self_drafting.lora import PRODUCTS, Lora, widths_of
from kvcache.documents.readings import Reading, readings_of

# Gives the last layer's output `[tokens, hidden]` for some of a set's questions.
Answerer = Callable[[Sequence[Question]], torch.Tensor]
# By layer and `Decoder` field: `[rank, inputs]` and `[outputs, rank]`.
Adapters = dict[tuple[int, str], tuple[torch.Tensor, torch.Tensor]]


class Student(nn.Module):
    """`bos` is the model's first token, if it has one.

    Attributes:
        set_tokens: the least and the most that a set's documents have.
        steps_in_a_set: how many steps its questions are shared among.
    """

    rate: ClassVar[float]
    set_tokens: ClassVar[tuple[int, int]]
    steps_in_a_set: ClassVar[int]

    def __init__(self, passes: Passes, bos: int | None) -> None:
        super().__init__()
        self._passes, self._bos = passes, bos

    def prepare(self, documents: DocumentSet) -> Answerer:
        """Does what no adapter changes."""
        raise NotImplementedError

    def adapters(self) -> Adapters:
        raise NotImplementedError

    def _apart(self, readings: Sequence[Reading]) -> tuple[Tokens, torch.Tensor]:
        """The readings, placed so that their kept tokens follow each other, and those `[kept]`."""
        kept = [max(0, len(ids) - skipped) for ids, skipped in readings]
        starts = [at - x.skipped for at, x in zip(itertools.accumulate([0, *kept]), readings)]  # noqa: B905
        tokens = self._passes.embed([ids for ids, _ in readings], starts)
        is_kept = torch.cat([torch.arange(len(ids)) >= skipped for ids, skipped in readings])
        return tokens, is_kept.nonzero()[:, 0].to(self._passes.device)


class Attuner(Student):
    """Low-rank adapters on the queries of the tokens that follow the documents."""

    rate, set_tokens, steps_in_a_set = 3e-3, (400, 2400), 3
    # The share of the model's parameters that the adapters may have, and the largest rank.
    MOST_PARAMETERS, MOST_RANK = 1e-3, 8

    def __init__(self, passes: Passes, bos: int | None, parameters: int) -> None:
        super().__init__(passes, bos)
        shapes = [(d.query.inputs, d.query.outputs) for d in passes.layers.decoders]
        rank = int(self.MOST_PARAMETERS * parameters / sum(map(sum, shapes)))
        rank = max(1, min(rank, self.MOST_RANK))
        self.loras = nn.ModuleList(Lora([shape], rank) for shape in shapes)

    def prepare(self, documents: DocumentSet) -> Answerer:
        passes, every = self._passes, range(self._passes.depth)
        first, *others = filter(None, (documents.start, *documents.documents))
        apart = (x for ids in others for x in readings_of(ids, self._bos, first[0] == self._bos))
        tokens, kept = self._apart([Reading(first, 0), *apart])
        history = {n: (k[kept], v[kept]) for n, (k, v) in passes.read(tokens, every)[1].items()}

        def answer(questions: Sequence[Question]) -> torch.Tensor:
            factors = {}
            for index, (lora, d) in enumerate(zip(self.loras, passes.layers.decoders, strict=True)):
                ((down, up),) = lora.factors()
                factors[index] = [(down, F.pad(up, (0, 2 * d.key.outputs))), None, None, None]
            return passes.ask(passes.asking(documents, questions), every, history, factors)

        return answer

    def adapters(self) -> Adapters:
        return {(n, "query"): (x.first[0].T, x.second[0]) for n, x in enumerate(self.loras)}


class CoMem(Student):
    """Below the `split`, each chunk sees only itself. The layers from there on get a LoRA."""

    rate, set_tokens, steps_in_a_set = 5e-4, (300, 1000), 1
    RANK = 32

    def __init__(self, passes: Passes, bos: int | None, split: int) -> None:
        super().__init__(passes, bos)
        self._lower, self._upper = range(split), range(split, passes.depth)
        upper = passes.layers.decoders[split:]
        self.loras = nn.ModuleList(Lora(widths_of(d), self.RANK) for d in upper)

    def prepare(self, documents: DocumentSet) -> Answerer:
        passes = self._passes
        start, *chunks = filter(None, (documents.start, *documents.documents))
        behind = (x for ids in chunks for x in readings_of(ids, self._bos, True))
        tokens, kept = self._apart([Reading(start, 0), *behind])
        pack = Tokens(
            passes.read(tokens, self._lower)[0][kept], tokens.positions[kept], [len(kept)]
        )
        # The lower layers see the question right after the start.
        lower = passes.read(passes.embed([start], [len(kept) - len(start)]), self._lower)[1]

        def answer(questions: Sequence[Question]) -> torch.Tensor:
            factors = {n: x.factors() for n, x in zip(self._upper, self.loras, strict=True)}
            asked = passes.asking(documents, questions)
            asked = asked._replace(x=passes.ask(asked, self._lower, lower))
            history = passes.read(pack, self._upper, factors)[1]
            return passes.ask(asked, self._upper, history, factors)

        return answer

    def adapters(self) -> Adapters:
        fields = [field for product in PRODUCTS for field in product]
        return {
            (n, field): (down, up)
            for n, lora in zip(self._upper, self.loras, strict=True)
            for field, (_, down, up) in zip(
                fields, lora.by_matrix(self._passes.layers.decoders[n]), strict=True
            )
        }
