"""Drafts with early exits, and keeps the lower layers' work for the pass that verifies.

A token that has left waits at its layer, and goes on with the first later one that gets there (as
in AdaDecode, arXiv 2506.03700). The draft ends with a token that leaves nowhere. All then stand
after the last router, and the verifying pass starts from there.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from drafters.base import Draft, Lead, Noise, Request, largest
from drafters.dflash.shape import Tables
from drafters.self_drafting.lora import products_of
from drafters.self_drafting.target import Layers, OpenPages, Pages, no_pages
from drafters.self_drafting.tide.exits import Router, log_odds
from quant.kernels import linear, rms_norm
from quant.transfers import upload

DRAFTS = 6
# A draft's chance must lie this far above the share of a pass that it costs.
MARGIN = 0.05
# A token's line in the batch, and its slot.
Cell = tuple[int, int]


class ExitDrafts:
    """The source.

    Attributes:
        routers: those that can pay, each with the chance from which it does.
    """

    def __init__(self, routers: Mapping[int, Router], tables: Tables, layers: Layers) -> None:
        self.tables, self.layers = tables, layers
        # A step's time goes by the bytes that it reads.
        sizes = [sum(x.nbytes for own in products_of(d) for x in own) for d in layers.decoders]
        head = tables.head.nbytes
        least = {n: (sum(sizes[: n + 1]) + head) / (sum(sizes) + head) + MARGIN for n in routers}
        self.routers = {
            n: (x, least[n]) for n, x in routers.items() if x.reach > log_odds(least[n])
        }

    def __call__(self) -> "ExitDrafter":
        return ExitDrafter(self)


class _Chain(NamedTuple):
    """`tokens` start with the row's latest, and `chances` with the first drafted one's."""

    request: Request
    tokens: list[int]
    chances: list[float]


class _Waiting(NamedTuple):
    """Tokens that have passed `depth` layers, in order. `x` is `[cells, hidden]`."""

    depth: int
    cells: list[Cell]
    x: torch.Tensor

    def joined(self, later: "_Waiting") -> "_Waiting":
        cells = self.cells + later.cells
        order = sorted(range(len(cells)), key=cells.__getitem__)
        x = torch.cat((self.x, later.x))
        return _Waiting(
            self.depth, sorted(cells), x if cells == sorted(cells) else x[upload(order, x.device)]
        )


class ExitDrafter:
    def __init__(self, source: ExitDrafts) -> None:
        self._source = source
        self.open_pages: OpenPages = no_pages
        # The latest cells, with their pages and angles.
        self._placed: tuple[Any, ...] = (None,)

    def forget(self, row: int) -> None:
        pass

    def propose(self, requests: Mapping[int, Request]) -> Mapping[int, Draft]:
        return {}

    @torch.no_grad()
    def lead(self, requests: Mapping[int, Request]) -> Lead | None:
        room = [1 + min(DRAFTS, request.limit) for request in requests.values()]
        if not self._source.routers or not (pages := self.open_pages(list(requests), room)):
            return None
        chains = [_Chain(r, [r.context[-1]], []) for r in requests.values()]
        # The deepest come first, and hold the earliest tokens.
        stack: list[_Waiting] = []
        slot, embedding = 0, self._source.tables.embedding
        while cells := [(line, slot) for line, own in enumerate(chains) if len(own.tokens) > slot]:
            tokens = upload([chains[line].tokens[slot] for line, _ in cells], embedding.data.device)
            stack.append(_Waiting(0, cells, embedding.rows(tokens)))
            seconds = self._step(pages, stack, chains, [x for x in cells if slot + 1 < room[x[0]]])
            slot += 1
        drafts = (Draft(own.tokens[1:], own.chances) for own in chains)
        head_start = _HeadStart(stack[0].depth, stack[0].x)
        return Lead(dict(zip(requests, drafts, strict=True)), head_start, seconds)

    def _step(
        self, pages: Pages, stack: list[_Waiting], chains: Sequence[_Chain], staying: list[Cell]
    ) -> float:
        """Runs the latest tokens until those `staying` have all left. Gives the layers' time."""
        seconds = 0.0
        for layer, (router, least) in self._source.routers.items():
            started = time.perf_counter()
            self._advance(pages, stack, layer + 1)
            seconds += time.perf_counter() - started
            if not staying:
                continue
            _, cells, x = stack[-1]
            chances = dict(zip(cells, map(_chance, router.odds(x)), strict=True))
            sure = [c for c in staying if chances[c] * math.prod(chains[c[0]].chances) > least]
            if sure:
                final = router.final(x[upload([*map(cells.index, sure)], x.device)])
                asked = [chains[line].request.from_slot(slot) for line, slot in sure]
                for cell, token in zip(sure, self._choose(final, asked), strict=True):
                    chains[cell[0]].tokens.append(token)
                    chains[cell[0]].chances.append(chances[cell])
                if not (staying := [cell for cell in staying if cell not in sure]):
                    break
        return seconds

    def _advance(self, pages: Pages, stack: list[_Waiting], depth: int) -> None:
        """Takes the latest tokens to this depth, and joins them with any that wait there."""
        layers, (first, cells, x) = self._source.layers, stack.pop()
        if cells is not self._placed[0]:
            slots: list[list[int]] = [[] for _ in pages.positions]
            for line, slot in cells:
                slots[line].append(slot)
            part = pages.part([min(own, default=0) for own in slots], [*map(len, slots)])
            positions = upload([pages.positions[line] + slot for line, slot in cells], x.device)
            self._placed = (cells, part, layers.angles(positions))
        _, part, angles = self._placed
        for index in range(first, depth):
            x = part.run(index, layers.decoders[index], x, angles[index])
        moved = _Waiting(depth, cells, x)
        stack.append(stack.pop().joined(moved) if stack and stack[-1].depth == depth else moved)

    def _choose(self, final: torch.Tensor, requests: Sequence[Request]) -> list[int]:
        """The tokens for the `final` states `[n, hidden]`."""
        source = self._source
        scores = linear(rms_norm(final, source.layers.norm), source.tables.head).float()[:, None]
        if noise := Noise.of(requests, 1, scores.device):
            scores = noise.perturb(scores[..., : noise.draws.shape[2]], None, 0)
        return largest(scores)[:, 0].tolist()


class _HeadStart(NamedTuple):
    """The `Shortcut` of a pass whose first `depth` layers have given `x` `[tokens, hidden]`."""

    depth: int
    x: torch.Tensor
    first: int = 0

    def layer(
        self,
        index: int,
        x: torch.Tensor,
        run: Callable[[torch.Tensor], torch.Tensor],
        fill: Callable[[torch.Tensor], object],
    ) -> torch.Tensor:
        return self.x if index < self.depth else run(x)


def _chance(odds: float) -> float:
    return 0.5 + 0.5 * math.tanh(odds / 2)
