"""What a block drafter keeps of each row's context."""

from collections.abc import Iterable, Mapping, Sequence

import torch

from drafters.base import Request
from quant.weights import Weight

MAX_CONTEXT_TOKENS, BLOCK_TOKENS = 1024, 32


class ContextTokens:
    """Context tokens outside the draft vocabulary. They may be drafted, as names tend to recur.

    Attributes:
        tensor, rows: on a CPU, `ids` `[n]` and their rows of the output head, `[n, hidden]`.
    """

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.tensor: torch.Tensor | None = None
        self.rows: torch.Tensor | None = None
        self._seen = 0

    def catch_up(self, context: Sequence[int], known: set[int], head: Weight) -> None:
        fresh = dict.fromkeys(context[max(self._seen, len(context) - 4 * MAX_CONTEXT_TOKENS) :])
        self._seen = len(context)
        new = [token for token in fresh if token not in known and token not in self.ids]
        if new:
            self.ids = (self.ids + new)[-MAX_CONTEXT_TOKENS:]
        # A GPU looks up all the rows' tokens in one launch, in each round.
        if new and head.data.is_cpu:
            rows = head.rows(torch.tensor(new))
            rows = rows if self.rows is None else torch.cat((self.rows, rows))
            self.tensor, self.rows = torch.tensor(self.ids), rows[-MAX_CONTEXT_TOKENS:]


class RowState:
    """One row's context up to `end`. Only verified tokens count, so nothing is ever rolled back.

    Attributes:
        features: parts `[tokens, aux_layers, hidden]`, of the last `pending` tokens.
        borrowed: how many of the last parts are views, which keep a whole pass's features alive.
        stored: the tokens before those, which have gone into the KV cache.
        kv: that cache, if the row has its own.
    """

    def __init__(self) -> None:
        self.end = self.pending = self.borrowed = self.stored = 0
        self.features: list[torch.Tensor] = []
        self.tokens = ContextTokens()
        self.kv = torch.empty(0, 0)

    def add(self, features: torch.Tensor, window: int) -> None:
        """Keeps the parts that reach into the last `window` tokens."""
        self.features.append(features[-window:].clone() if len(features) > window else features)
        self.pending, self.borrowed = self.pending + len(self.features[-1]), self.borrowed + 1
        while self.pending - len(self.features[0]) >= window:
            self.pending -= len(self.features.pop(0))

    def trim(self, window: int) -> None:
        """Leaves at most the `window` that `add` was given."""
        if (surplus := self.pending - window) > 0:
            self.features[0], self.pending = self.features[0][surplus:], window

    def take(self) -> list[torch.Tensor]:
        """Hands over the pending features, which then count as stored."""
        features, self.stored = self.features, self.stored + self.pending
        self.features, self.pending, self.borrowed = [], 0, 0
        return features


def copy_borrowed(rows: Iterable[RowState]) -> None:
    """Replaces the rows' views by one copy of them all."""
    parts = {row: row.features[-row.borrowed :] for row in rows if row.borrowed}
    joined = torch.cat([part for own in parts.values() for part in own])
    copies = joined.split([sum(map(len, own)) for own in parts.values()])
    for row, copy in zip(parts, copies, strict=True):
        row.features[-row.borrowed :], row.borrowed = [copy], 0


class LastStates:
    """A `Reader` that needs only the hidden states of each row's last cached token."""

    def __init__(self, layer_ids: tuple[int, ...]) -> None:
        self.layer_ids = layer_ids
        self._last: dict[int, tuple[int, torch.Tensor]] = {}

    def observe(self, row: int, start: int, features: torch.Tensor) -> None:
        # The view of a block is replaced in the next round. That of a prompt is large.
        if count := len(features):
            self._last[row] = (
                start + count,
                features[-1].clone() if count > BLOCK_TOKENS else features[-1],
            )

    def forget(self, row: int) -> None:
        self._last.pop(row, None)

    def ready(self, requests: Mapping[int, Request]) -> dict[int, Request]:
        """Those whose states are up to date."""
        known = (row for row in requests if row in self._last)
        return {k: requests[k] for k in known if self._last[k][0] == len(requests[k].context) - 1}

    def stacked(self, rows: Sequence[int]) -> torch.Tensor:
        """`[rows, aux_layers, hidden]`."""
        return torch.stack([self._last[row][1] for row in rows])
