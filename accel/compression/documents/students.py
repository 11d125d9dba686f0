"""The two ways of reading documents apart, each with the adapter that it trains."""

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import nn

from accel.compression.documents.passes import Factors, History, Passes, Tokens
from accel.data.document_sets import DocumentSet
from drafters.self_drafting.lora import PRODUCTS, Lora, widths_of
from kvcache.documents.readings import Reading, readings_of

# By layer and `Decoder` field: `[rank, inputs]` and `[outputs, rank]`.
Adapters = dict[tuple[int, str], tuple[torch.Tensor, torch.Tensor]]


class Student(nn.Module):
    """`bos` is the model's first token, if it has one.

    Attributes:
        set_tokens: the least and the most text that a set's documents have beside their facts.
    """

    rate: ClassVar[float]
    set_tokens: ClassVar[tuple[int, int]]

    def __init__(self, passes: Passes, bos: int | None) -> None:
        super().__init__()
        self._passes, self._bos = passes, bos

    def forward(self, documents: DocumentSet) -> torch.Tensor:
        """The last layer's output `[tokens, hidden]` for the set's questions."""
        raise NotImplementedError

    def adapters(self) -> Adapters:
        raise NotImplementedError

    def _apart(self, readings: Sequence[Reading], start: int) -> tuple[Tokens, torch.Tensor]:
        """The readings, with their kept tokens in a row from `start` on, and those `[kept]`."""
        kept = [max(0, len(ids) - skipped) for ids, skipped in readings]
        places = itertools.accumulate(kept[:-1], initial=start)
        starts = [at - x.skipped for at, x in zip(places, readings, strict=True)]
        tokens = self._passes.embed([ids for ids, _ in readings], starts)
        is_kept = torch.cat([torch.arange(len(ids)) >= skipped for ids, skipped in readings])
        return tokens, is_kept.nonzero()[:, 0].to(self._passes.device)


class Attuner(Student):
    """Low-rank adapters on the queries: one for the tokens after the documents, one for reading.

    The paper has only the first. But a small model notes whom a fact is about only once it has seen
    a like one, so keys that were read alone lack what a query would have to pick them by.
    """

    rate, set_tokens = 5e-3, (20, 1200)
    # The share of the model's parameters that the adapters may have, and the largest rank.
    MOST_PARAMETERS, MOST_RANK = 1e-3, 8

    def __init__(self, passes: Passes, bos: int | None, parameters: int) -> None:
        super().__init__(passes, bos)
        # The choice is made in the middle layers, and the first ones then need no gradient.
        self._layers = range(passes.depth // 5, passes.depth - passes.depth // 8)
        queries = [passes.layers.decoders[n].query for n in self._layers]
        shapes = [(query.inputs, query.outputs) for query in queries]
        rank = int(self.MOST_PARAMETERS * parameters / (2 * sum(map(sum, shapes))))
        rank = max(1, min(rank, self.MOST_RANK))
        self.loras: Any = nn.ModuleList(Lora([shape, shape], rank) for shape in shapes)
        self._start: tuple[list[int], History] = [], {}

    def forward(self, documents: DocumentSet) -> torch.Tensor:
        passes, every = self._passes, range(self._passes.depth)
        first, *others = filter(None, (documents.start, *documents.documents))
        apart = [x for ids in others for x in readings_of(ids, self._bos, first[0] == self._bos)]
        tokens, kept = self._apart(apart, len(first))
        if self._start[0] != first:
            self._start = first, passes.read(passes.embed([first], [0]), every)[1]
        start = self._start[1]
        history = {
            n: (torch.cat((start[n][0], k[kept])), torch.cat((start[n][1], v[kept])))
            for n, (k, v) in passes.read(tokens, every, self._factors(1))[1].items()
        }
        return passes.ask(passes.asking(documents), every, history, self._factors(0))

    def adapters(self) -> Adapters:
        return {
            (n, name): (lora.first[role].T, lora.second[role])
            for n, lora in zip(self._layers, self.loras, strict=True)
            for role, name in enumerate(("query", "reading_query"))
        }

    def _factors(self, role: int) -> Factors:
        """The queries share their product with the keys and values, which get zeros."""
        factors = {}
        for n, lora in zip(self._layers, self.loras, strict=True):
            (down, up), others = lora.factors()[role], self._passes.layers.decoders[n].key.outputs
            factors[n] = [(down, F.pad(up, (0, 2 * others))), None, None, None]
        return factors


class CoMem(Student):
    """Below the `split`, each chunk sees only itself. The layers from there on get a LoRA."""

    rate, set_tokens = 5e-4, (20, 800)
    RANK = 32

    def __init__(self, passes: Passes, bos: int | None, split: int) -> None:
        super().__init__(passes, bos)
        self._lower, self._upper = range(split), range(split, passes.depth)
        upper = passes.layers.decoders[split:]
        self.loras: Any = nn.ModuleList(Lora(widths_of(d), self.RANK) for d in upper)

    def forward(self, documents: DocumentSet) -> torch.Tensor:
        passes = self._passes
        start, *chunks = filter(None, (documents.start, *documents.documents))
        behind = (x for ids in chunks for x in readings_of(ids, self._bos, True))
        tokens, kept = self._apart([Reading(start, 0), *behind], 0)
        x = passes.read(tokens, self._lower)[0][kept]
        # The lower layers see the question right after the start.
        lower = passes.read(passes.embed([start], [len(kept) - len(start)]), self._lower)[1]
        asked = passes.asking(documents)
        asked = asked._replace(x=passes.ask(asked, self._lower, lower))
        factors = {n: lora.factors() for n, lora in zip(self._upper, self.loras, strict=True)}
        joined = Tokens(x, tokens.positions[kept], [len(kept)])
        history = passes.read(joined, self._upper, factors)[1]
        return passes.ask(asked, self._upper, history, factors)

    def adapters(self) -> Adapters:
        fields = [field for product in PRODUCTS for field in product]
        return {
            (n, field): (down, up)
            for n, lora in zip(self._upper, self.loras, strict=True)
            for field, (_, down, up) in zip(
                fields, lora.by_matrix(self._passes.layers.decoders[n]), strict=True
            )
        }
