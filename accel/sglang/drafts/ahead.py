"""Rounds for a GPU, in which the host never waits for a result.

SGLang's overlap scheduler launches a step before it has read the last one. So the host plans from
text that is one step old, and learns from a round two steps later. The device lines the drafts up
with what has been written meanwhile, and accepts them.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from accel.sglang.drafts.blocks import NO_DRAFT, Accepted, Grid
from accel.sglang.drafts.drafting import Drafting, Limits, Listener, Outcome, rows_of
from drafters.base import Recycler, Request, Source
from drafters.block_drafter.ahead import AheadDrafter
from drafters.block_drafter.drafting import BlockSource
from drafters.control.round import Round
from drafters.verify import Tree
from kvcache.quantization.codecs import MAX_DECODE_TOKENS
from quant.transfers import Download, upload


class AheadDrafting(Drafting[Grid]):
    """`overlaps` is whether the scheduler launches a step before it has read the last one."""

    def __init__(
        self,
        sources: Mapping[str, Source],
        limits: Limits,
        ranks: Any,
        device: torch.device,
        overlaps: bool,
    ) -> None:
        ahead = {name: _ahead(source, limits) for name, source in sources.items()}
        super().__init__(ahead, limits, ranks)
        self.controller.run_ahead_of(device)
        if self._drafter:
            self._drafter.reserve()
        self._overlaps = overlaps
        # The work that waits for each step's results.
        self._steps: deque[list[Callable[[], None]]] = deque()
        # The most tokens that each row writes in the last step, and in this one.
        self._unseen: dict[int, int] = {}
        self._writing: dict[int, int] = {}
        self._rows: list[int] = []

    def begin_step(self) -> None:
        self._take_in(keep=int(self._overlaps))
        self._steps.append([])
        self._unseen, self._writing = self._writing if self._overlaps else {}, {}
        for row, text in self._texts.items():
            request = self._requests[row]
            text.extend(request.output_ids[len(text) - len(request.origin_input_ids) :])

    def later(self, work: Callable[[], None]) -> None:
        self._steps[-1].append(work)

    def swap(self, source: Source, replay: Callable[[], Iterable[Any]]) -> None:
        """This waits for the last step, whose features are part of the replay."""
        self._take_in(keep=1)
        super().swap(_ahead(source, self.limits), replay)

    def restart(self, requests: Sequence[Any]) -> None:
        super().restart(requests)
        self._writing = dict.fromkeys(rows_of(requests), 1)

    def plan(
        self, requests: Sequence[Any], lengths: torch.Tensor, latest: torch.Tensor, branches: bool
    ) -> Grid:
        """Always chains: the host does not yet know the token that a tree would grow from."""
        self._rows, self._round = self._begin_round(requests), None
        width, planned = 1, dict[int, Sequence[int]]()
        if self._drafter:
            self._drafter.begin_round(self._rows, latest, lengths)
        if len(requests) > self.limits.requests:
            self._writing = dict.fromkeys(self._rows, 1)
            return Grid(latest, None, lengths)
        if self._ranks.is_first_rank:
            planned = self._ask()
            self._round = self.controller.round
            width = self._round.block or 1
            self._writing = {row: 1 + count for row, count in self._round.widths.items()}
        if (width := self._ranks.broadcast_object(width)) == 1:
            return Grid(latest, None, lengths)
        if self._round:
            drafts = self._line_up(self._round, planned, width, lengths, latest)
        else:
            drafts = latest.new_empty(len(requests), width - 1)
        self._ranks.broadcast(drafts)
        return Grid(latest, drafts, lengths)

    def learn(
        self,
        blocks: Grid,
        accepted: Accepted,
        features: torch.Tensor | None,
        listeners: Sequence[Listener] = (),
    ) -> None:
        rows, round, width = self._rows, self._round, blocks.width
        ended = self.controller.clock() if round else 0.0
        if self._drafter and features is not None:
            size = (len(rows), width, len(self._drafter.layer_ids), -1)
            self._drafter.observe_blocks(features.reshape(size), blocks.positions, accepted.counts)
        elif self.controller.reader and features is not None:
            self._observe_later(blocks, accepted, features)
        if not (round or listeners):
            return
        parts = [accepted.counts[:, None], blocks.tokens[:, :1], accepted.tokens]
        download = Download(
            torch.cat(parts if blocks.drafts is None else [*parts, blocks.drafts], 1)
        )
        if round and round.unread:
            round.unread.prefetch()
        verified = None
        if self._digests is not None:
            # The digests, then each block's tokens and its first position.
            more = (blocks.tokens, blocks.positions[:, :1])
            verified = Download(
                torch.cat((self._digests.view(len(rows), -1), *(x.int() for x in more)), 1)
            )

        def take_in() -> None:
            table = download.tensor().numpy()
            written = [line[2 : 2 + line[0]] for line in table[:, : 2 + width].tolist()]
            if round:
                self.controller.learn(dict(zip(rows, written, strict=True)), ended, round)
            if round and round.recycler and verified:
                self._recycle(round.recycler, rows, verified.tensor().numpy(), width)
            for listener in listeners:
                latest, drafted = table[:, 1].tolist(), (table[:, 2 + width :] >= 0).sum(1).tolist()
                paths = [range(len(tokens)) for tokens in written]
                listener(Outcome(rows, latest, drafted, [width] * len(rows), written, paths))

        self.later(take_in)

    @property
    def _drafter(self) -> AheadDrafter | None:
        reader = self.controller.reader
        return reader if isinstance(reader, AheadDrafter) else None

    def _observe(self, row: int, start: int, features: torch.Tensor) -> None:
        if self._drafter:
            self._drafter.observe(row, start, features)
        else:
            # A graph's next replay overwrites a prompt's.
            super()._observe(row, start, features.clone())

    def _observe_later(self, blocks: Grid, accepted: Accepted, features: torch.Tensor) -> None:
        """For a reader that must know on the host what was accepted."""
        assert self.controller.reader
        owners = [self._requests[row] for row in self._rows]
        size = (len(owners), blocks.width, len(self.controller.reader.layer_ids), -1)
        # The next replay of a graph overwrites its output.
        rows, parts = self._rows, features.reshape(size).clone()
        spans = Download(torch.stack((blocks.positions[:, 0], accepted.counts.long()), 1))

        def observe() -> None:
            for row, owner, (start, count), part in zip(
                rows, owners, spans.tolist(), parts, strict=True
            ):
                if self._requests.get(row) is owner:
                    Drafting._observe(self, row, start, part[:count])

        self.later(observe)

    def _recycle(self, to: Recycler, rows: Sequence[int], table: np.ndarray, width: int) -> None:
        for row, line in zip(rows, table, strict=True):
            *tokens, length = line[-1 - width :].tolist()
            if len(text := self._texts.get(row, ())) >= length:
                before = [*text[max(0, length - MAX_DECODE_TOKENS) : length], tokens[0]]
                digests = line[: -1 - width].reshape(width, -1)
                to.recycle(row, before, Tree.chain(tokens[1:]), digests)

    def _take_in(self, keep: int) -> None:
        while len(self._steps) > keep:
            for work in self._steps.popleft():
                work()

    def _ask(self) -> dict[int, Sequence[int]]:
        asked: dict[int, Request] = {}
        for row in self._rows:
            if row not in self._texts:
                self._new_text(row)
            asked[row] = self._request(row)
        unseen = {row: self._unseen.get(row, 0) for row in self._rows}
        return self.controller.plan_blocks(asked, self.limits.widths, unseen)

    def _line_up(
        self,
        round: Round,
        planned: Mapping[int, Sequence[int]],
        width: int,
        lengths: torch.Tensor,
        latest: torch.Tensor,
    ) -> torch.Tensor:
        """The drafts `[requests, width - 1]`.

        A draft from the host goes on from the last token that the host knows. If its guess of the
        latest token turns out wrong, the block drafter's takes its place.
        """
        places = {row: at for at, row in enumerate(round.unread or ())}
        copied = max(round.unseen.values()) + width + 1
        table = np.full((len(planned), 4 + copied), NO_DRAFT, np.int64)
        for line, (row, tokens) in zip(table, planned.items(), strict=True):
            context, limit, _ = round.requests[row]
            own = [len(context) - 1, self._last_position(row), limit, places.get(row, -1)]
            if tokens and tokens[0] >= 0:
                own += (context[-1], *tokens)
            line[: len(own)] = own
        sent = upload(table, latest.device)
        known, last, most, place = sent[:, :4].split(1, 1)
        slots, lengths = torch.arange(width, device=latest.device), lengths[:, None]
        found = sent[:, 4:].gather(1, (lengths - known + slots).clamp_(0, copied - 1))
        drafts = found[:, 1:]
        if round.unread:
            unread = round.unread.tokens
            unread = F.pad(unread, (0, width - 1 - unread.shape[1]), value=NO_DRAFT)
            is_copy = (found[:, :1] == latest[:, None]) | (place < 0)
            drafts = drafts.where(is_copy, unread[place[:, 0]])
        return drafts.masked_fill(slots[1:] > most.minimum(last - lengths), NO_DRAFT)


def _ahead(source: Source, limits: Limits) -> Source:
    if isinstance(source, BlockSource):
        return functools.partial(AheadDrafter, source, limits.drafter_rows)
    return source
