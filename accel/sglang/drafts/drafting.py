"""Tracks the running requests' tokens, and asks the controller for their drafts.

Neither this nor `ahead` imports SGLang, so that rounds can be tested without a server.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch

from accel.runtime.draft_sources import DRAFTER, draft_limit
from accel.sglang.drafts.blocks import Accepted, Blocks
from drafters.base import Request, Shortcut, Source
from drafters.control.controller import Controller
from drafters.control.estimates import Estimates
from drafters.control.round import Round
from drafters.self_drafting.target import Borrower, Pages
from drafters.verify import Tree
from kvcache.trees import along

B = TypeVar("B")


class Limits(NamedTuple):
    """
    Attributes:
        widths: the lengths of the blocks that the model can run, from 1 up.
        requests: a batch of more has no drafts.
        drafter_rows: how many requests the block drafter has memory for.
    """

    widths: Sequence[int]
    context: int
    evicts: bool
    requests: int
    drafter_rows: int
    vocabulary: int


class Outcome(NamedTuple):
    """A round, request by request. The model ran on `inputs` tokens, and wrote from `paths`."""

    rows: Sequence[int]
    latest: Sequence[int]
    drafted: Sequence[int]
    inputs: Sequence[int]
    written: Sequence[Sequence[int]]
    paths: Sequence[Sequence[int]]


Listener = Callable[[Outcome], None]


class Drafting(ABC, Generic[B]):
    """Requests are keyed by their row in the request pool.

    The controller's choices depend on timing, so the first of SGLang's group of `ranks` drafts for
    all. A step is `begin_step`, and then `restart` and `read_prompts`, or `plan` and `learn`.
    """

    def __init__(self, sources: Mapping[str, Source], limits: Limits, ranks: Any) -> None:
        self.controller = Controller(sources, Estimates())
        self.limits, self._ranks = limits, ranks
        self._requests: dict[int, Any] = {}
        self._texts: dict[int, array[int]] = {}
        # The step's round, unless no source was asked on this rank.
        self._round: Round | None = None
        self._digests: torch.Tensor | None = None
        self._observed: set[int] = set()

    @property
    def shortcut(self) -> Shortcut | None:
        """For the pass that has been planned, if a drafter has begun it."""
        return self._round.lead.shortcut if self._round and self._round.lead else None

    def trusting(self, logits: torch.Tensor) -> torch.Tensor:
        """As `Round.trusting`."""
        return self._round.trusting(logits) if self._round else logits

    def lend(self, pages: Callable[[Sequence[int], Sequence[int], Any], Pages]) -> None:
        """`pages` takes the rows, their lengths and the room of `OpenPages`."""

        def open_pages(rows: Sequence[int], room: Sequence[int] | None) -> Pages:
            return pages(rows, [len(self._texts[row]) - 1 for row in rows], room)

        for drafter in self.controller.drafters.values():
            if isinstance(drafter, Borrower):
                drafter.open_pages = open_pages

    def begin_step(self) -> None:
        """Takes in what earlier steps have sent to the host."""

    def later(self, work: Callable[[], None]) -> None:
        """Runs `work`, in turn, once the host has waited for this step anyway."""
        work()

    def swap(self, source: Source, replay: Callable[[], Iterable[Any]]) -> None:
        """Replaces the block drafter. `replay` gives arguments for its `observe`."""
        self.controller.swap(DRAFTER, source)
        for known in replay():
            self._observe(*known)

    def restart(self, requests: Sequence[Any]) -> None:
        """Frees the rows of ended requests, and those that others take over in this prefill."""
        new = dict(zip(rows_of(requests), requests, strict=True))
        self.keep_only([
            row
            for row, request in self._requests.items()
            if not (request.finished() or request.is_retracted)
            and (row not in new or (new[row] is request and row not in self._texts))
        ])  # fmt: skip
        self._requests |= new

    def keep_only(self, rows: Collection[int]) -> None:
        for row in self._requests.keys() - rows:
            self._forget(row)

    def read_prompts(
        self,
        requests: Sequence[Any],
        starts: Sequence[int],
        counts: Sequence[int],
        features: torch.Tensor | None,
    ) -> None:
        """`features` is `[tokens, aux_layers * hidden]`, for `counts` tokens from `starts` on."""
        if (reader := self.controller.reader) and features is not None:
            parts = features.unflatten(1, (len(reader.layer_ids), -1)).split(list(counts))
            for row, start, part in zip(rows_of(requests), starts, parts, strict=True):
                self._observe(row, start, part)

    @abstractmethod
    def plan(
        self, requests: Sequence[Any], lengths: torch.Tensor, latest: torch.Tensor, branches: bool
    ) -> B:
        """The blocks, given each request's cached length and its latest, uncached token.

        They are chains unless the batch allows `branches`.
        """

    def read_logits(self, logits: torch.Tensor) -> None:
        """Takes the pass's `[tokens, vocabulary]`, before the sampler overwrites them."""
        recycler = self._round and self._round.recycler
        self._digests = recycler.digest(logits) if recycler else None

    @abstractmethod
    def learn(
        self,
        blocks: B,
        accepted: Accepted,
        features: torch.Tensor | None,
        listeners: Sequence[Listener] = (),
    ) -> None:
        """`features` is `[tokens, aux_layers * hidden]`, for the tokens that the model ran on."""

    def _observe(self, row: int, start: int, features: torch.Tensor) -> None:
        """As `Reader.observe`, within the drafter's budget."""
        if len(self._observed) < self.limits.drafter_rows:
            self._observed.add(row)
        if row in self._observed and self.controller.reader:
            self.controller.reader.observe(row, start, features)

    def _forget(self, row: int) -> None:
        del self._requests[row]
        self._texts.pop(row, None)
        self._observed.discard(row)
        self.controller.forget(row)

    def _begin_round(self, requests: Sequence[Any]) -> list[int]:
        self.keep_only(rows := rows_of(requests))
        self._requests.update(zip(rows, requests, strict=True))
        return rows

    def _new_text(self, row: int) -> "array[int]":
        request = self._requests[row]
        # An image's tokens are hashes, which no table has a row for.
        ids = np.array(request.origin_input_ids, np.int64)
        ids[ids >= self.limits.vocabulary] = 0
        self._texts[row] = text = array("q", ids.tobytes())
        text.extend(request.output_ids)
        return text

    def _last_position(self, row: int) -> int:
        """The last that may be drafted. It leaves room for the bonus token."""
        request = self._requests[row]
        end: int = len(request.origin_input_ids) + request.sampling_params.max_new_tokens
        return min(end, self.limits.context) - 2

    def _request(self, row: int) -> Request:
        length, limits = len(text := self._texts[row]) - 1, self.limits
        room = self._last_position(row) - length
        limit = draft_limit(limits.widths[-1], room, length if limits.evicts else None)
        # SGLang's sampling noise is not known yet, so the likeliest token is the best guess.
        return Request(text, limit, None)


class HostDrafting(Drafting[Blocks]):
    """For a CPU, where reading a result costs nothing, and padding costs time."""

    def __init__(self, sources: Mapping[str, Source], limits: Limits, ranks: Any) -> None:
        super().__init__(sources, limits, ranks)
        self._rows: list[int] = []

    def plan(
        self, requests: Sequence[Any], lengths: torch.Tensor, latest: torch.Tensor, branches: bool
    ) -> Blocks:
        self._rows, self._round = self._begin_round(requests), None
        known, tokens = lengths.tolist(), latest.tolist()
        drafts = self._drafts(known, tokens, branches) if self._ranks.is_first_rank else None
        drafts = self._ranks.broadcast_object(drafts)
        return Blocks(tokens, drafts, known)

    def learn(
        self,
        blocks: Blocks,
        accepted: Accepted,
        features: torch.Tensor | None,
        listeners: Sequence[Listener] = (),
    ) -> None:
        if not self._ranks.is_first_rank:
            return
        rows, counts = self._rows, accepted.counts.tolist()
        written = [own[:n] for own, n in zip(accepted.tokens.tolist(), counts, strict=True)]
        by_row = dict(zip(rows, written, strict=True))
        if self._round:
            self.controller.learn(by_row, self.controller.clock())
        if self._round and self._round.recycler and self._digests is not None:
            digests = self._digests.split(blocks.input_counts)
            for row, tree, own in zip(rows, blocks.drafts, digests, strict=True):
                self._round.recycler.recycle(row, self._texts[row], tree, own.numpy())
        for row, tokens in by_row.items():
            self._texts[row].extend(tokens)
        if (reader := self.controller.reader) and features is not None:
            parts = features.unflatten(1, (len(reader.layer_ids), -1)).split(blocks.input_counts)
            for row, start, path, part in zip(
                rows, blocks.lengths, blocks.paths, parts, strict=True
            ):
                self._observe(row, start, along(part, path))
        for listener in listeners:
            inputs = blocks.input_counts
            drafted = [count - 1 for count in inputs]
            listener(Outcome(rows, blocks.latest, drafted, inputs, written, blocks.paths))

    def _drafts(self, lengths: Sequence[int], latest: Sequence[int], branches: bool) -> list[Tree]:
        for row, length, token in zip(self._rows, lengths, latest, strict=True):
            # Under the overlap scheduler, a request's own `output_ids` lag behind by one step.
            if row not in self._texts:
                self._new_text(row)[length:] = array("q", [token])
        if len(self._rows) > self.limits.requests:
            return [Tree()] * len(self._rows)
        asked = {row: self._request(row) for row in self._rows}
        greedy = (
            {row for row in asked if self._requests[row].sampling_params.top_k == 1}
            if self.controller.is_trusting
            else ()
        )
        trees, self._round = self.controller.plan(asked, branches, greedy), self.controller.round
        return list(trees.values())


def rows_of(requests: Sequence[Any]) -> list[int]:
    return [request.kv.req_pool_idx for request in requests]
