"""Picks a block's draft tokens from its final hidden states."""

import math
from collections.abc import Sequence

import torch

from drafters.base import Draft, Request
from drafters.dflash.blocks import Blocks
from drafters.dflash.network import MLPHead, Network, TableHead
from drafters.dflash.shape import Tables
from drafters.kernels.chain import Chain, MarkovHead, greedy_drafts
from drafters.kernels.weights import Converter
from drafters.methods.base import Method, greedy
from quant import native
from quant.kernels import linear
from quant.weights import Weight

# A draft ends once the product of its confidences falls to this.
MIN_CHANCE = 0.05
MAX_CONTEXT_TOKENS = 1024


class ContextTokens:
    """Context tokens outside the draft vocabulary. They may be drafted, as names tend to recur."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.tensor: torch.Tensor | None = None
        self.rows: torch.Tensor | None = None
        self._seen = 0

    def catch_up(self, context: Sequence[int], known: set[int], head: Weight) -> None:
        fresh = dict.fromkeys(context[max(self._seen, len(context) - 4 * MAX_CONTEXT_TOKENS) :])
        self._seen = len(context)
        if new := [token for token in fresh if token not in known and token not in self.ids]:
            rows = head.rows(torch.tensor(new, device=head.data.device))
            rows = rows if self.rows is None else torch.cat((self.rows, rows))
            self.ids, self.rows = (self.ids + new)[-MAX_CONTEXT_TOKENS:], rows[-MAX_CONTEXT_TOKENS:]
            self.tensor = torch.tensor(self.ids, device=rows.device)


class Chooser:
    """`head` holds the output head's rows for the draft vocabulary, `ids` `[n]`."""

    def __init__(self, network: Network, tables: Tables, convert: Converter) -> None:
        self._shape, self._tables, self._device = network.shape, tables, convert.device
        self.head, self._ids = tables.head, [] if tables.ids is None else tables.ids.tolist()
        self._known = set(self._ids)
        all_ids = torch.arange(self._shape.vocabulary, device=self._device)
        self.ids = all_ids if tables.ids is None else tables.ids.long()
        self._grows = tables.ids is not None and not tables.is_head_reduced
        if tables.ids is not None and self._grows:
            self.head = Weight(tables.head.rows(tables.ids).to(tables.head.dtype))
        head = network.markov_head
        self._mlp = convert.mlp(head.mlp, head.norm) if isinstance(head, MLPHead) else None
        parts = (head.markov_w1, head.markov_w2) if isinstance(head, TableHead) else ()
        self._bigrams = [convert.linear(part) for part in parts]
        self._markov = None
        if self._mlp and self.head.tiled:
            scale = self._shape.embedding_scale
            self._markov = MarkovHead(self._mlp, tables.embedding, self.head, self.ids, scale)

    def embed(self, tokens: Sequence[int] | torch.Tensor) -> torch.Tensor:
        """`[..., hidden]`."""
        rows = self._tables.embedding.rows(torch.as_tensor(tokens, device=self._device))
        return rows if self._shape.embedding_scale == 1 else rows * self._shape.embedding_scale

    def catch_up(self, requests: Sequence[Request], extras: Sequence[ContextTokens]) -> None:
        for request, extra in zip(requests, extras, strict=True) if self._grows else ():
            extra.catch_up(request.context, self._known, self._tables.head)

    def choose(
        self, states: torch.Tensor, requests: Sequence[Request], extras: Sequence[ContextTokens]
    ) -> list[Draft]:
        """`states` is `[requests, drafts, hidden]`."""
        self.catch_up(requests, extras)
        if self._markov and not native.wants_reference() and not any(r.pick for r in requests):
            pairs = zip(extras, requests, strict=True)
            chains = [Chain(extra.tensor, extra.rows, r.context[-1], r.limit) for extra, r in pairs]
            return greedy_drafts(self._markov, states, chains, MIN_CHANCE)
        return self._slot_by_slot(states, requests, extras)

    def _slot_by_slot(
        self, states: torch.Tensor, requests: Sequence[Request], extras: Sequence[ContextTokens]
    ) -> list[Draft]:
        tokens = [[request.context[-1]] for request in requests]
        confidences: list[list[float]] = [[] for _ in requests]
        # Without an MLP head, one read of the output head serves all the slots.
        shared = None if self._mlp else linear(states, self.head)
        for slot, state in enumerate(states.unbind(1)):
            active_rows = [
                row
                for row, chances in enumerate(confidences)
                if len(chances) == slot < requests[row].limit and math.prod(chances) > MIN_CHANCE
            ]
            if not active_rows:
                break
            previous = [row[-1] for row in tokens]
            if self._mlp:
                state = self._mlp.add_to(state, torch.cat((state, self.embed(previous)), 1))
            logits = linear(state, self.head) if shared is None else shared[:, slot]
            if self._bigrams:
                codes = self._bigrams[0].rows(torch.tensor(previous, device=self._device))
                logits = linear(codes, self._bigrams[1], logits)
            for row in active_rows:
                # SGLang pads the output head beyond the vocabulary.
                scores, extra = logits[row, : self._shape.vocabulary], extras[row]
                if extra.rows is not None:
                    scores = torch.cat((scores, extra.rows @ state[row]))
                token, confidence = self._pick(scores.float(), extra.ids, requests[row], slot)
                tokens[row].append(token)
                confidences[row].append(confidence)
        return [Draft(row[1:], chances) for row, chances in zip(tokens, confidences, strict=True)]

    def _pick(
        self, scores: torch.Tensor, extra_ids: list[int], request: Request, slot: int
    ) -> tuple[int, float]:
        """`scores` `[n]` cover the draft vocabulary and then `extra_ids`."""
        if request.pick is None:
            best, place = scores.softmax(0).max(0)
            chance, index = float(best), int(place)
            if self._ids:
                index -= len(self._ids)
                index = self._ids[index] if index < 0 else extra_ids[index]
            return index, 0.0 if math.isnan(chance) else chance
        scores = scores.nan_to_num()
        total = scores.logsumexp(0)
        if (ids := self._tables.ids) is not None:
            ids = torch.cat((ids, ids.new_tensor(extra_ids)))
            full = scores.new_full((self._shape.vocabulary,), -torch.inf)
            scores = full.index_copy_(0, ids, scores)
        token = request.pick(slot, scores)
        return token, math.exp(min(0.0, float(scores[token] - total)))


def method_drafts(method: Method, blocks: Blocks, requests: Sequence[Request]) -> list[Draft]:
    """A method's drafts, each truncated to its request's limit."""

    def choose(logits: torch.Tensor, ids: torch.Tensor, first: int) -> torch.Tensor:
        columns = greedy(logits, ids, first)
        for row, request in enumerate(requests):
            for at in range(min(logits.shape[1], request.limit - first) if request.pick else 0):
                assert request.pick
                scores, tokens = logits[row, at].float().nan_to_num(), ids[row, at]
                full = scores.new_full((blocks.shape.vocabulary,), -torch.inf)
                token = request.pick(first + at, full.scatter_reduce_(0, tokens, scores, "amax"))
                columns[row, at] = (tokens == token).nonzero()[0, 0]
        return columns

    last = method.draft(blocks, choose)[-1]
    found = zip(requests, last.tokens.tolist(), last.confidences().tolist(), strict=True)
    return [Draft(tokens[: r.limit], chances[: r.limit]) for r, tokens, chances in found]
