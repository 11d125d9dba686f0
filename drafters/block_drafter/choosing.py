"""Picks a block's draft tokens from its final hidden states."""

import math
from collections.abc import Iterator, Sequence

import torch

from drafters.base import Draft, Request
from drafters.block_drafter.rows import ContextTokens
from drafters.dflash.blocks import Blocks
from drafters.dflash.network import MLPHead, Network, TableHead
from drafters.dflash.shape import Tables
from drafters.kernels.chain import Chain, MarkovHead, greedy_drafts
from drafters.kernels.weights import Converter
from drafters.methods.base import Choose, Guess, greedy, guess
from quant import native
from quant.kernels import linear
from quant.weights import Weight

# On a CPU a draft ends once the product of its confidences falls to this.
MIN_CHANCE = 0.05


class Chooser:
    """`head` holds the output head's rows for the draft vocabulary, `ids` `[n]`.

    Attributes:
        grows: whether context tokens outside that vocabulary may be drafted.
    """

    def __init__(self, network: Network, tables: Tables, convert: Converter) -> None:
        self._shape, self._tables, self._device = network.shape, tables, convert.device
        self.head, self._known = tables.head, set([] if tables.ids is None else tables.ids.tolist())
        all_ids = torch.arange(self._shape.vocabulary, device=self._device)
        self.ids = all_ids if tables.ids is None else tables.ids.long()
        self.grows = tables.ids is not None and not tables.is_head_reduced
        if tables.ids is not None and self.grows:
            self.head = Weight(tables.head.rows(tables.ids).to(tables.head.dtype))
        head = network.markov_head
        self._mlp = convert.mlp(head.mlp, head.norm) if isinstance(head, MLPHead) else None
        parts = (head.markov_w1, head.markov_w2) if isinstance(head, TableHead) else ()
        self._bigrams = [convert.linear(part) for part in parts]
        self._markov = None
        if self._mlp and self.head.tiled:
            scale = self._shape.embedding_scale
            self._markov = MarkovHead(self._mlp, tables.embedding, self.head, self.ids, scale)

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        """`[..., hidden]` for `tokens` `[...]`."""
        rows = self._tables.embedding.rows(tokens)
        return rows if self._shape.embedding_scale == 1 else rows * self._shape.embedding_scale

    def catch_up(self, extra: ContextTokens, context: Sequence[int]) -> None:
        if self.grows:
            extra.catch_up(context, self._known, self._tables.head)

    def chain(
        self, blocks: Blocks, states: torch.Tensor, choose: Choose
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yields the tokens and confidences `[n, any]` of the next slots, and reads neither.

        `states` is `[n, drafts, hidden]`. A Markov head takes one slot at a time.
        """
        # Without an MLP head, one read of the output head serves all the slots.
        shared = None if self._mlp else blocks.logits(states).float()
        if shared is not None and not self._bigrams:
            whole = guess(blocks, shared, choose)
            yield whole.tokens, whole.confidences()
            return
        tokens, ids = blocks.anchors[:, None], blocks.ids[:, :1]
        for slot, state in enumerate(states.split(1, 1)):
            if self._mlp:
                state = self._mlp.add_to(state, torch.cat((state, self.embed(tokens)), 2))
            logits = blocks.logits(state).float() if shared is None else shared[:, slot : slot + 1]
            if self._bigrams:
                bias = linear(self._bigrams[0].rows(tokens), self._bigrams[1])
                logits[..., : blocks.fixed_columns] += bias[..., : blocks.fixed_columns]
            columns = choose(logits, ids, slot)
            tokens = ids[:, 0].gather(1, columns)
            yield tokens, Guess(tokens, logits, columns).confidences()

    def drafts(
        self,
        blocks: Blocks,
        states: torch.Tensor,
        choose: Choose,
        requests: Sequence[Request],
        extras: Sequence[ContextTokens],
    ) -> list[Draft]:
        """The `chain` on a CPU, as far as the requests' limits and `MIN_CHANCE` allow."""
        if self._markov and choose is greedy and not native.wants_reference():
            pairs = zip(extras, requests, strict=True)
            chains = [Chain(extra.tensor, extra.rows, r.context[-1], r.limit) for extra, r in pairs]
            return greedy_drafts(self._markov, states, chains, MIN_CHANCE)
        found: list[tuple[list[int], list[float]]] = [([], []) for _ in requests]
        active = set(range(len(requests)))
        for tokens, confidences in self.chain(blocks, states, choose):
            for own, chances in zip(tokens.T.tolist(), confidences.T.tolist(), strict=True):
                for row in [*active]:
                    drafted, so_far = found[row]
                    drafted.append(own[row])
                    so_far.append(chances[row])
                    if len(drafted) == requests[row].limit or math.prod(so_far) <= MIN_CHANCE:
                        active.remove(row)
            if not active:
                break
        return [Draft(*row) for row in found]
