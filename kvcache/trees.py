"""Trees of new tokens, which one decode pass verifies.

A sequence's first new token is the root, and a parent comes before its children. A token's
ancestors are a mask, whose bit k stands for the sequence's new token k. The token is stored in
the slot of its index, but its position is its depth, and it sees only the history, its ancestors
and itself. Afterwards one path is kept, and its rows move to the slots of their positions.
"""

from collections.abc import Sequence

import torch

from quant.transfers import upload

# For each sequence, the ancestors of each new token.
Trees = Sequence[Sequence[int]]
# For each sequence, the new tokens that are kept, from the root on.
Paths = Sequence[Sequence[int]]


def chain(count: int) -> list[int]:
    """The ancestors of tokens that each follow the last."""
    return [(1 << index) - 1 for index in range(count)]


def positions_of(starts: Sequence[int], counts: Sequence[int], trees: Trees | None) -> list[int]:
    """Of all the new tokens, if each sequence's first is at its start. Without `trees`, chains."""
    depths = [map(int.bit_count, own) for own in trees] if trees else map(range, counts)
    return [start + depth for start, own in zip(starts, depths, strict=True) for depth in own]


def path_to(ancestors: Sequence[int], index: int) -> list[int]:
    """The indices from the root to this token."""
    return [*(k for k in range(index) if ancestors[index] >> k & 1), index]


def is_in_place(path: Sequence[int]) -> bool:
    """Whether the path is the tree's first tokens, so that no row has to move."""
    return not path or path[-1] == len(path) - 1


def along(rows: torch.Tensor, path: Sequence[int]) -> torch.Tensor:
    """The path's rows of a tree's `[tokens, ...]`."""
    return rows[: len(path)] if is_in_place(path) else rows[upload(path, rows.device)]
