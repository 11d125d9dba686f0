"""Fills blocks on the target's own layers. It reads the cache and never writes to it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from drafters.base import RANKS, DeviceDrafts, Draft, Noise, Request, largest, ranked
from drafters.dflash.shape import Tables
from drafters.self_drafting.base import Sizes
from drafters.self_drafting.lora import LoraLayers
from drafters.self_drafting.target import OpenPages, Pages, no_pages
from quant.kernels import linear, rms_norm
from quant.transfers import upload

MASKED = -1
# For drafts of several passes. The paper's range is 0.1 to 0.6.
DRAFT_BOUND = 0.35


def revealed(entropies: torch.Tensor, bound: float) -> torch.Tensor:
    """The entropy-bounded sampler. `entropies` `[n, slots]` is infinite where there is no mask.

    It takes the most slots whose entropies, leaving out the largest, sum to at most `bound`.
    """
    ordered, order = entropies.sort(dim=1, stable=True)
    is_taken = (F.pad(ordered[:, :-1], (1, 0)).cumsum(1) <= bound) & ordered.isfinite()
    return torch.zeros_like(is_taken).scatter_(1, order, is_taken)


@dataclass
class BlockFillers:
    """The source.

    Attributes:
        mask: `[hidden]`, a mask's embedding.
        factors: each layer's, of its `Lora`.
        trusted_bound: the entropy bound of blocks that are not verified, if the user asks for such.
        on_reveal: gets each trusted token's row, its index in the context and its logits.
    """

    sizes: Sizes
    tables: Tables
    layers: LoraLayers
    mask: torch.Tensor
    factors: Sequence[Sequence[tuple[torch.Tensor, torch.Tensor]]]
    trusted_bound: float | None = None
    on_reveal: Callable[[int, int, torch.Tensor], None] | None = None

    def __call__(self) -> "BlockFiller":
        return BlockFiller(self)

    def logits(self, pages: Pages, positions: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """One pass: float32 `[n, rows, vocabulary]`, for `tokens` and `positions` `[n, rows]`."""
        (n, rows), layers = tokens.shape, self.layers.layers
        is_masked = tokens == MASKED
        x = self.tables.embedding.rows(tokens.clamp(min=0)).where(~is_masked[..., None], self.mask)
        is_adapted = is_masked.cumsum(1) > 0
        is_later = is_masked.new_ones(rows, rows).triu(1)
        hidden = torch.where(is_later & ~is_adapted[..., None], -torch.inf, 0.0)[:, None, None]
        x, gate = x.flatten(0, 1), is_adapted.view(-1, 1).to(x)

        def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
            scale, shape = layers.decoders[index].scale, (n, rows, k.shape[1], -1, layers.dim)
            before, log_sums = pages.attend(index, q := q.contiguous(), scale)
            # As `[n, kv_heads, group, rows, dim]`. The history counts as one more key.
            q, k, v, before = (y.reshape(shape).permute(0, 2, 3, 1, 4) for y in (q, k, v, before))
            log_sums = log_sums.view(*shape[:4], 1).permute(0, 2, 3, 1, 4)
            scores = torch.cat((log_sums, torch.add(hidden, q @ k.mT, alpha=scale)), 4)
            weights = scores.softmax(4).to(v)
            out = torch.addcmul(weights[..., 1:] @ v, weights[..., :1], before)
            return out.permute(0, 3, 1, 2, 4).reshape(n * rows, -1)

        for index, angles in enumerate(layers.angles(positions.flatten())):
            x = self.layers.run(index, x, angles, attention, self.factors[index], gate)
        logits = linear(rms_norm(x, layers.norm), self.tables.head)
        return logits[:, : self.sizes.vocabulary].float().unflatten(0, (n, rows))


class BlockFiller:
    def __init__(self, source: BlockFillers) -> None:
        self._source, self.passes = source, 0
        self.is_trusted = source.trusted_bound is not None
        self.open_pages: OpenPages = no_pages

    def forget(self, row: int) -> None:
        pass

    def propose(self, requests: Mapping[int, Request]) -> Mapping[int, Draft]:
        found = self._blocks(requests, DRAFT_BOUND, self._source.sizes.passes, False)
        limits = {row: request.limit for row, request in requests.items()}
        return DeviceDrafts(limits, *found) if found else {}

    def fill(self, requests: Mapping[int, Request]) -> Mapping[int, Draft]:
        assert self._source.trusted_bound is not None
        found = self._blocks(requests, self._source.trusted_bound, None, True)
        chains = zip(requests.items(), found[0][..., 0].tolist(), strict=True) if found else ()
        return {row: Draft(own[: r.limit], [1.0] * len(own[: r.limit])) for (row, r), own in chains}

    @torch.inference_mode()
    def _blocks(
        self, requests: Mapping[int, Request], bound: float, passes: int | None, is_trusted: bool
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Tokens and confidences `[n, drafts, ranks]`. The last of `passes` reveals the rest."""
        if not (pages := self.open_pages(list(requests), None)):
            return None
        source, batch, device = self._source, list(requests.values()), self._source.mask.device
        n, drafts = len(batch), source.sizes.drafts
        sent = upload(
            [[r.context[-1] for r in batch], [r.limit for r in batch], pages.positions], device
        )
        anchors, limits, starts = sent[..., None]
        slots, noise = torch.arange(drafts, device=device), Noise.of(batch, drafts, device)
        tokens = anchors.new_full((n, drafts, min(RANKS, source.sizes.vocabulary)), MASKED)
        chances, is_open = torch.zeros_like(tokens, dtype=torch.float32), slots < limits
        lines = list(range(n))
        for number in range(1, (passes or drafts) + 1):
            at, counts = upload(lines, device), [drafts * (line in lines) for line in range(n)]
            inputs = torch.cat((anchors, tokens[:, :-1, 0]), 1)[at]
            logits = source.logits(pages.part([0] * n, counts), starts[at] + slots, inputs)
            self.passes += 1
            is_taken = is_open[at]
            if number != passes:
                entropies = torch.special.entr(logits.softmax(2)).sum(2).nan_to_num(0)
                is_taken = revealed(entropies.where(is_taken, torch.inf), bound)
            if noise:
                draws = noise.draws[at, :, : logits.shape[2]]
                logits = noise._replace(draws=draws).perturb(logits, None, 0)
            for kept, new in zip(
                (tokens, chances), ranked(logits, largest(logits), RANKS), strict=True
            ):
                kept[at] = new.where(is_taken[..., None], kept[at])
            is_open[at] &= ~is_taken
            if is_trusted and source.on_reveal:
                for place, slot in is_taken.nonzero().tolist():
                    row = list(requests)[lines[place]]
                    source.on_reveal(row, len(requests[row].context) + slot, logits[place, slot])
            if number == passes or not (lines := is_open.any(1).nonzero()[:, 0].tolist()):
                break
        return tokens.clamp_(min=0), chances
