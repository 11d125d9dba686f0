"""xPress (arXiv 2608.02438): a small causal head refines all the slots at once, several times."""

import torch
from torch import nn

from drafters.dflash.blocks import Blocks, TokenTable
from drafters.dflash.network import MLP
from drafters.dflash.shape import Shape, Tables
from drafters.methods.base import Choose, Guess, LossInputs, Method, guess, has_settled
from quant.weights import Weight

FREE_PASSES, FREE_WEIGHT = 3, 0.3
FIRST_BASE_WEIGHT, LAST_BASE_WEIGHT = 0.6, 0.2
FOLDED_ROWS = 8192


class Table(nn.Module):
    """A row for each token, learnt as a linear map of a frozen table's row.

    A short run sees few of the tokens, and would leave most independent rows untrained.
    """

    weight: torch.Tensor

    def __init__(self, tokens: int, width: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(tokens, width))
        self.mixing: nn.Linear | None = None
        self._frozen: TokenTable | None = None

    def tie_to(self, frozen: Weight, gain: float, starts_at_zero: bool) -> None:
        self._frozen = lambda tokens: frozen.rows(tokens).float() * gain
        self.mixing = nn.Linear(frozen.inputs, self.weight.shape[1], bias=False)
        if starts_at_zero:
            nn.init.zeros_(self.mixing.weight)

    def fold(self) -> None:
        for tokens in torch.arange(len(self.weight), device=self.weight.device).split(FOLDED_ROWS):
            self.weight[tokens] = self(tokens)
        self.mixing = self._frozen = None

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """`[..., width]` for `tokens` `[...]`."""
        rows = self.weight[tokens].float()
        return rows + self.mixing(self._frozen(tokens)) if self.mixing and self._frozen else rows


class Mixer(nn.Module):
    """Adds to each channel of a slot a weighted sum of it over the slots so far."""

    def __init__(self, width: int, block: int) -> None:
        super().__init__()
        self.L = nn.Parameter(torch.zeros(width, block, block))

    def weights(self) -> torch.Tensor:
        """`[block, block, width]`."""
        return self.L.tril().permute(1, 2, 0).contiguous()


class XPress(Method):
    PREFIX, PASSES, MAX_PASSES = "xpress_head", 4, 31

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        rank = self.settings.rank
        self.w1, self.w2 = (Table(shape.vocabulary, rank) for _ in range(2))
        self.down_h, self.down_g = (nn.Linear(shape.hidden, rank, bias=False) for _ in range(2))
        self.in_proj = nn.Linear(3 * rank, rank, bias=False)
        self.mix = Mixer(rank, shape.block)
        self.mlp = MLP(rank, 2 * rank, rank)

    def begin_training(self, tables: Tables, is_fresh: bool) -> None:
        sample = torch.arange(0, len(self.w1.weight), 7, device=tables.embedding.data.device)
        # Embeddings are smaller than the states that they are concatenated with.
        size = float(tables.embedding.rows(sample).float().square().mean().sqrt())
        self.w1.tie_to(tables.embedding, 1 / size, starts_at_zero=not is_fresh)
        self.w2.tie_to(tables.head, 1, starts_at_zero=True)

    def end_training(self) -> None:
        self.w1.fold()
        self.w2.fold()

    def loss(self, blocks: Blocks, inputs: LossInputs) -> torch.Tensor:
        logits, refine = self.refiner(blocks)
        base_weight = FIRST_BASE_WEIGHT + inputs.progress * (LAST_BASE_WEIGHT - FIRST_BASE_WEIGHT)
        total = inputs.loss(refine(inputs.tokens)) + base_weight * inputs.loss(logits)
        # Each step scores one of the free-running passes in rotation, at a third of the cost.
        with torch.no_grad():
            for _ in range(inputs.step % FREE_PASSES):
                logits = refine(guess(blocks, logits).tokens)
        return total + FREE_WEIGHT * inputs.loss(refine(guess(blocks, logits).tokens))

    def draft(self, blocks: Blocks, choose: Choose) -> list[Guess]:
        logits, refine = self.refiner(blocks)
        guesses = [guess(blocks, logits, choose)]
        for _ in range(self.settings.passes):
            guesses.append(guess(blocks, refine(guesses[-1].tokens), choose))
            # No slot reads the last one, so another pass would give the same.
            if has_settled(guesses[-1].tokens[:, :-1], guesses[-2].tokens[:, :-1]):
                break
        return guesses

    def refiner(self, blocks: Blocks) -> tuple[torch.Tensor, TokenTable]:
        """The backbone's logits, and a pass from tokens `[n, drafts]` to better logits."""
        states, mixing = blocks.states(blocks.masked()), blocks.once(self.mix.weights)
        base, local = blocks.logits(states[:, 1:]), self.down_h(states)
        fixed = (local, self.down_g(states.mean(1, keepdim=True)).expand_as(local))

        def refine(tokens: torch.Tensor) -> torch.Tensor:
            # The anchor's slot has the anchor for its predecessor, as in vLLM.
            previous = self.w1(blocks.after_anchor(blocks.after_anchor(tokens[:, :-1])))
            x = self.in_proj(torch.cat((*fixed, previous.to(local.dtype)), 2))
            mixed = x[:, 1:] + (mixing[1:] * x[:, None]).sum(2)
            return base + blocks.logits(mixed + self.mlp(mixed), self.w2)

        return base, refine
