"""Picks a block's draft tokens from its final hidden states."""

from collections.abc import Sequence

import torch
from torch import nn

from drafters.base import Noise, ranked
from drafters.block_drafter.rows import ContextTokens
from drafters.dflash.blocks import DraftColumns
from drafters.dflash.network import MLPHead, TableHead
from drafters.dflash.shape import Tables
from drafters.kernels.markov import MarkovHead
from drafters.kernels.weights import Converter
from drafters.methods.base import Guess, greedy, guess
from quant.kernels import linear
from quant.weights import Weight


class Chooser:
    """It is made from a drafter's Markov head, if that has one.

    Attributes:
        head: the output head's rows for the draft vocabulary, `ids` `[n]`.
        grows: whether context tokens outside that vocabulary may be drafted.
        markov: the MLP head, if it can run in the native kernel.
    """

    def __init__(
        self,
        head: nn.Module | None,
        tables: Tables,
        convert: Converter,
        vocabulary: int,
        embedding_scale: float = 1.0,
    ) -> None:
        self._scale, self._tables = embedding_scale, tables
        self.head, self._known = tables.head, set([] if tables.ids is None else tables.ids.tolist())
        all_ids = torch.arange(vocabulary, device=convert.device)
        self.ids = all_ids if tables.ids is None else tables.ids.long()
        self.grows = tables.ids is not None and not tables.is_head_reduced
        if tables.ids is not None and self.grows:
            self.head = Weight(tables.head.rows(tables.ids).to(tables.head.dtype))
        self._mlp = convert.mlp(head.mlp, head.norm) if isinstance(head, MLPHead) else None
        parts = (head.markov_w1, head.markov_w2) if isinstance(head, TableHead) else ()
        self._bigrams = [convert.linear(part) for part in parts]
        self.markov: MarkovHead | None = None
        if self._mlp and self.head.tiled:
            self.markov = MarkovHead(self._mlp, tables.embedding, self.head, self.ids, self._scale)

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        """`[..., hidden]` for `tokens` `[...]`."""
        rows = self._tables.embedding.rows(tokens)
        return rows if self._scale == 1 else rows * self._scale

    def catch_up(self, extra: ContextTokens, context: Sequence[int]) -> None:
        if self.grows:
            extra.catch_up(context, self._known, self._tables.head)

    def chain(
        self, blocks: DraftColumns, states: torch.Tensor, noise: Noise | None, ranks: int
    ) -> list[torch.Tensor]:
        """Tokens and confidences `[n, drafts, ranks]`. It reads neither.

        `states` is `[n, drafts, hidden]`. A Markov head scores a slot after the last one's best.
        """
        choose = noise.choose if noise else greedy
        # Without an MLP head, one read of the output head serves all the slots.
        shared = None if self._mlp else blocks.logits(states).float()
        if shared is not None and not self._bigrams:
            return ranked_tokens(guess(blocks, shared, choose), noise, ranks)
        tokens, ids, slots = blocks.anchors[:, None], blocks.ids[:, :1], []
        for slot, state in enumerate(states.split(1, 1)):
            if self._mlp:
                state = self._mlp.add_to(state, torch.cat((state, self.embed(tokens)), 2))
            logits = blocks.logits(state).float() if shared is None else shared[:, slot : slot + 1]
            if self._bigrams:
                bias = linear(self._bigrams[0].rows(tokens), self._bigrams[1])
                logits[..., : blocks.fixed_columns] += bias[..., : blocks.fixed_columns]
            columns = choose(logits, ids, slot)
            tokens = ids[:, 0].gather(1, columns)
            slots.append(ranked_tokens(Guess(tokens, logits, columns, ids), noise, ranks, slot))
        return [torch.cat(parts, 1) for parts in zip(*slots, strict=True)]


def ranked_tokens(
    last: Guess, noise: Noise | None, ranks: int, first: int = 0
) -> list[torch.Tensor]:
    """A guess's tokens with their runners-up, and their confidences: both `[n, slots, ranks]`."""
    scores = noise.perturb(last.logits, last.ids, first) if noise else last.logits
    columns, chances = ranked(scores, last.columns, ranks)
    return [last.ids.gather(2, columns), chances]
