"""DEdit (arXiv 2609.38510): the backbone reads its draft in place of the masks, and edits it."""

import torch

from drafters.dflash.blocks import Blocks
from drafters.methods.base import Choose, Guess, LossInputs, Method, guess, has_settled

# Which slots get the true tokens: the most confident, the least confident, or none.
SURE, UNSURE, UNMIXED = PROPOSAL_MIXES = ("sure", "unsure", "none")
# The share of blocks that keep their draft unmixed, as in decoding.
UNMIXED_SHARE = 0.25


class DEdit(Method):
    """It has no weights of its own."""

    PREFIX, IS_CAUSAL, PASSES, MAX_PASSES = "editor", False, 3, 31

    def loss(self, blocks: Blocks, inputs: LossInputs) -> torch.Tensor:
        first = _logits(blocks)
        mixed = self.proposal_mix(guess(blocks, first.detach()), inputs)
        return inputs.loss(first) + inputs.loss(_logits(blocks, mixed))

    def draft(self, blocks: Blocks, choose: Choose) -> list[Guess]:
        guesses = [guess(blocks, _logits(blocks), choose)]
        for _ in range(self.settings.passes - 1):
            guesses.append(guess(blocks, _logits(blocks, guesses[-1].tokens), choose))
            if has_settled(guesses[-1].tokens, guesses[-2].tokens):
                break
        return guesses

    def proposal_mix(self, draft: Guess, inputs: LossInputs) -> torch.Tensor:
        """ProposalMix: the draft `[n, drafts]`, with a random share of its tokens corrected."""
        if self.settings.proposal_mix == UNMIXED:
            return draft.tokens
        count, slots = draft.tokens.shape
        order = draft.confidences().argsort(dim=1, descending=self.settings.proposal_mix == SURE)
        shares = inputs.uniform(count, 1) * (inputs.uniform(count, 1) >= UNMIXED_SHARE)
        is_corrected = (order.argsort(dim=1) + 0.5 < shares * slots) & (inputs.labels >= 0)
        return inputs.tokens.where(is_corrected, draft.tokens)


def _logits(blocks: Blocks, draft: torch.Tensor | None = None) -> torch.Tensor:
    rows = blocks.masked() if draft is None else blocks.embed(blocks.after_anchor(draft))
    return blocks.logits(blocks.states(rows)[:, 1:])
