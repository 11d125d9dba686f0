"""What the controller has planned for one pass."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from drafters.base import DeviceDrafts, Lead, Recycler, Request
from drafters.control.accounts import Account
from drafters.control.clock import Instant
from drafters.control.forest import Forest, Node
from drafters.verify import Tree, trusted


@dataclass
class Round:
    """What `plan` has done for one pass.

    Attributes:
        unseen: for each row, the most tokens that earlier passes may have written past its context.
        lengths: of the contexts, as the sources saw them.
        asked: when the sources had answered. Growing the trees then counts as the pass's cost.
        starting: the accounts of the sources that had new rows to read.
        recycler: the source that wants this pass's logits, if it was asked.
        nodes, trees: what each row verifies, in the order of its block.
        block: the tokens that each row is padded to, if rows are padded.
        trusted: the rows whose chains are to be accepted unverified.
        lead: the part of the pass that a source has run, if one has.
        forgone: the tokens that the other sources' drafts would then have given.
    """

    requests: Mapping[int, Request]
    unseen: Mapping[int, int]
    lengths: dict[int, int]
    forest: Forest
    draft_started: Instant
    asked: Instant = 0.0
    started: Instant = 0.0
    calls: list[tuple[Account, Instant, Instant]] = field(default_factory=list)
    starting: set[Account] = field(default_factory=set)
    unread: DeviceDrafts | None = None
    unread_source: str = ""
    recycler: Recycler | None = None
    nodes: dict[int, list[Node]] = field(default_factory=dict)
    trees: dict[int, Tree] = field(default_factory=dict)
    widths: dict[int, int] = field(default_factory=dict)
    block: int | None = None
    trusted: Collection[int] = ()
    lead: Lead | None = None
    forgone: float = 0.0

    @property
    def tokens(self) -> int:
        rows = len(self.widths)
        return rows * self.block if self.block else rows + sum(self.widths.values())

    def trusting(self, logits: torch.Tensor) -> torch.Tensor:
        """What tokens are chosen by, for the pass's `logits` `[slots, vocabulary]`."""
        if not self.trusted:
            return logits
        return trusted(logits, [*self.trees.values()], [row in self.trusted for row in self.trees])

    def path(self, row: int, written: Sequence[int]) -> Sequence[int]:
        """The slots of the row's block from which the target wrote these tokens."""
        if self.block:
            return range(len(written))
        return (self.unread.resolved(self.trees[row]) if self.unread else self.trees[row]).path(
            written
        )

    def drafted(self, row: int) -> list[tuple[str, int]]:
        """The source and depth of each drafted token, with those that filled a padded block."""
        known = [(node.source, len(node.path) - 1) for node in self.nodes[row]]
        source = known[-1][0] if known else self.unread_source
        return known + [(source, depth) for depth in range(len(known), self.widths[row])]
