"""A set of documents and its questions through the model's layers, with gradients."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from accel.data.document_sets import DocumentSet, Question
from drafters.self_drafting.lora import LoraLayers
from drafters.self_drafting.target import Target
from quant.transfers import upload

# By layer: each product's factors, as `LoraLayers.run` takes them.
Factors = Mapping[int, Sequence[tuple[torch.Tensor, torch.Tensor] | None]]
# By layer: keys and values `[tokens, heads, dim]`.
History = dict[int, tuple[torch.Tensor, torch.Tensor]]


class Tokens(NamedTuple):
    """Texts of these `sizes`, end to end. `x` is `[tokens, hidden]`, and `positions` `[tokens]`."""

    x: torch.Tensor
    positions: torch.Tensor
    sizes: list[int]


class Passes:
    def __init__(self, target: Target) -> None:
        assert target.layers
        self.layers, self.device = target.layers, target.device
        self.depth = len(target.layers.decoders)
        self._embedding, self._head = target.tables.embedding, target.tables.head.dense()
        self._lora = LoraLayers(target.layers, has_gradients=True)

    def embed(self, texts: Sequence[Sequence[int]], starts: Sequence[int]) -> Tokens:
        """`starts` has each text's first position."""
        ids = [token for text in texts for token in text]
        positions = [
            at + n for text, at in zip(texts, starts, strict=True) for n in range(len(text))
        ]
        both = upload([ids, positions], self.device)
        return Tokens(self._embedding.rows(both[0]), both[1], [len(text) for text in texts])

    def read(
        self, tokens: Tokens, layers: range, factors: Factors | None = None
    ) -> tuple[torch.Tensor, History]:
        """The output `[tokens, hidden]` for texts that each see themselves alone, and their KV."""
        history: History = {}

        def attention(index: int, *parts: torch.Tensor) -> torch.Tensor:
            history[index] = parts[1], parts[2]
            scale, outs = self.layers.decoders[index].scale, []
            for text in zip(
                *(part.to(parts[2]).split(tokens.sizes) for part in parts), strict=True
            ):
                q, k, v = (x.transpose(0, 1)[None] for x in text)
                out = F.scaled_dot_product_attention(
                    q, k, v, is_causal=True, scale=scale, enable_gqa=True
                )
                outs.append(out[0].transpose(0, 1).flatten(1))
            return torch.cat(outs)

        return self._run(tokens, layers, attention, factors), history

    def ask(
        self, tokens: Tokens, layers: range, history: History, factors: Factors | None = None
    ) -> torch.Tensor:
        """The output `[tokens, hidden]` for texts that each see the history and themselves."""
        own = torch.block_diag(*(torch.ones(n, n, dtype=torch.bool).tril() for n in tokens.sizes))
        mask = F.pad(own, (len(history[layers[0]][0]), 0), value=True).to(self.device)

        def attention(index: int, queries: torch.Tensor, *new: torch.Tensor) -> torch.Tensor:
            joined = (torch.cat((old.to(x), x)) for old, x in zip(history[index], new, strict=True))
            return self._lora.attend(index, queries.to(new[1]), *joined, mask=mask)

        return self._run(tokens, layers, attention, factors)

    def log_probs(self, x: torch.Tensor, questions: Sequence[Question]) -> torch.Tensor:
        """`[predictions, vocabulary]`, from the questions' last states `[tokens, hidden]`.

        A question has one for each token of its answer, and one for the next.
        """
        parts = zip(x.split([len(question.ids) for question in questions]), questions, strict=True)
        x = torch.cat([states[-1 - question.answer_tokens :] for states, question in parts])
        x = self.layers.norm.reference(x.to(self.layers.norm.weight))
        return F.linear(x.to(self._head), self._head).float().log_softmax(1)

    def asking(self, documents: DocumentSet) -> Tokens:
        questions = documents.questions
        end = len(documents.start) + sum(map(len, documents.documents))
        return self.embed([question.ids for question in questions], [end] * len(questions))

    def _run(
        self,
        tokens: Tokens,
        layers: range,
        attention: Callable[..., torch.Tensor],
        factors: Factors | None,
    ) -> torch.Tensor:
        x, angles = tokens.x, self.layers.angles(tokens.positions)
        for index in layers:
            own = (factors or {}).get(index, ())
            x = self._lora.run(index, x, angles[index], partial(attention, index), own)
        return x
