"""Grows one tree for each row from all the sources, likeliest token first.

This is DDTree's search (arXiv 2604.12989), over the merged offers. A node's children are asked for
only when the search goes on past it, so that a narrow tree costs little.
"""

import heapq
import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from drafters.base import Children, Draft, Proposal
from drafters.control.calibration import Calibration, Offer
from drafters.verify import Tree

NEGLIGIBLE_CHANCE = 0.015
# A token counts as the first source's that gives at least this share of its probability.
CREDITED_SHARE = 0.25

Path = tuple[int, ...]


class Node(NamedTuple):
    """The last token of `path`, and the `chance` that all of the path is accepted.

    Attributes:
        source: who offered the token.
        needs: the last source, in the controller's order, without which the path would be missing.
    """

    row: int
    path: Path
    chance: float
    source: str = ""
    needs: str = ""


class Forest:
    """One round's proposals. Sources are added in the controller's order.

    Attributes:
        offers: by row and path, for each node whose children were asked for.
    """

    def __init__(self, calibration: Calibration) -> None:
        self.calibration = calibration
        self.offers: dict[tuple[int, Path], list[Offer]] = {}
        self._order = {"": 0}
        self._proposals: defaultdict[int, list[tuple[str, Proposal, Children]]] = defaultdict(list)
        self._futures: dict[int, tuple[str, Draft]] = {}

    def add(self, source: str, proposals: Mapping[int, Proposal]) -> None:
        self._order[source] = len(self._order)
        for row, proposal in proposals.items():
            self._proposals[row].append((source, proposal, proposal.children(())))

    def add_futures(self, source: str, drafts: Mapping[int, Draft]) -> None:
        """Drafts whose tokens only the device knows, with forecasts for their confidences."""
        self._order[source] = len(self._order)
        self._futures = {row: (source, draft) for row, draft in drafts.items()}

    def promises(self, row: int, tokens: float) -> bool:
        """Whether one of the row's chains is expected to give this many tokens by itself."""
        for source, draft, _ in self._proposals.get(row, ()):
            chance, expected = 1.0, 0.0
            for child in zip(*draft[:2], strict=True) if isinstance(draft, Draft) else ():
                # Other rows' successes raise the calibrated chance, and must not silence this one.
                chance *= min(child[1], self.calibration.merged([(source, [child])])[0].share)
                if (expected := expected + chance) >= tokens:
                    return True
                if chance < NEGLIGIBLE_CHANCE:
                    break
        return False

    def first_chance(self, row: int) -> float:
        """The chance of the row's likeliest first token."""
        return max((node.chance for node in self._known(Node(row, (), 1.0))), default=0.0)

    def best_first(self, limits: Mapping[int, int], branches: bool) -> Iterator[Node]:
        """All rows' nodes by falling chance. Without `branches`, each row gets its best path."""
        heap: list[tuple[float, int, Node]] = []
        numbers, counts = itertools.count(), Counter[int]()

        def expand(node: Node) -> None:
            if counts[node.row] < limits[node.row]:
                children = self._children(node)
                for child in children if branches else _best(children):
                    heapq.heappush(heap, (-child.chance, next(numbers), child))

        for row in limits:
            expand(Node(row, (), 1.0))
        while heap:
            node = heapq.heappop(heap)[2]
            if counts[node.row] < limits[node.row]:
                counts[node.row] += 1
                yield node
                expand(node)

    def best_chain(self, row: int, limit: int, unseen: int) -> list[Node]:
        """The host's best path past its guess of `unseen` tokens, or the device's if better."""
        chain, futures = [Node(row, (), 1.0)], [Node(row, (), 1.0)]
        while len(chain) <= unseen + limit and (best := _best(self._known(chain[-1]))):
            chain += best
        while len(futures) <= limit and (best := _best(self._unknown(futures[-1]))):
            futures += best
        return max(chain[1 + unseen :], futures[1:], key=lambda own: sum(x.chance for x in own))

    def _children(self, node: Node) -> list[Node]:
        if node.row not in self._futures:
            return self._known(node)
        known = self._known(node) if min(node.path, default=0) >= 0 else []
        kinds = sorted((known, self._unknown(node)), key=lambda own: [x.chance for x in _best(own)])
        # The two may be the same tokens, so the weaker kind gains only where the other misses.
        left = max(0.0, 1 - sum(child.chance for child in kinds[1]) / (node.chance or 1))
        weaker = (child._replace(chance=left * child.chance) for child in kinds[0])
        return kinds[1] + [child for child in weaker if child.chance >= NEGLIGIBLE_CHANCE]

    def _known(self, node: Node) -> list[Node]:
        row, path = node.row, node.path
        offered = [
            (source, children)
            for source, proposal, first in self._proposals.get(row, ())
            if (children := proposal.children(path) if path else first)
        ]
        offers = self.offers[row, path] = self.calibration.merged(offered)
        rates: dict[int, float] = {}
        for token, share, _, _ in offers:
            rates[token] = rates.get(token, 0.0) + share
        nodes = []
        for token, share, source, _ in offers:
            rate = rates.get(token, -1.0)
            if node.chance * rate >= NEGLIGIBLE_CHANCE and share >= CREDITED_SHARE * rate:
                nodes.append(self._child(node, token, rates.pop(token), source))
        return nodes

    def _unknown(self, node: Node) -> list[Node]:
        source, draft = self._futures.get(node.row, ("", Draft((), ())))
        return [
            self._child(node, token, rate, source)
            for token, rate in draft.children(node.path)
            if node.chance * rate >= NEGLIGIBLE_CHANCE
        ]

    def _child(self, node: Node, token: int, rate: float, source: str) -> Node:
        needs = source if self._order[source] > self._order[node.needs] else node.needs
        return Node(node.row, (*node.path, token), node.chance * rate, source, needs)


def whole_chain(row: int, draft: Draft, source: str) -> list[Node]:
    """The nodes of a chain that is verified whatever its chances."""
    chances = itertools.accumulate(draft.confidences, operator.mul)
    return [
        Node(row, tuple(draft.tokens[:length]), chance, source, source)
        for length, chance in enumerate(chances, 1)
    ]


def depth_first(nodes: Iterable[Node]) -> tuple[list[Node], Tree]:
    """Lays out one row's nodes, which come best first, so that its best path needs no moving."""
    below: defaultdict[Path, list[Node]] = defaultdict(list)
    for node in nodes:
        below[node.path[:-1]].append(node)
    ordered, parents = list[Node](), list[int]()
    stack = [(node, 0) for node in reversed(below[()])]
    while stack:
        node, parent = stack.pop()
        ordered.append(node)
        parents.append(parent)
        stack += [(child, len(ordered)) for child in reversed(below.get(node.path, ()))]
    return ordered, Tree([node.path[-1] for node in ordered], parents)


def _best(nodes: Sequence[Node]) -> list[Node]:
    return [max(nodes, key=lambda node: node.chance)] if nodes else []
