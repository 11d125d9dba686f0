"""The table that a bundle stores: the model's mean prediction after each context of a text."""

import numpy as np
import torch

from drafters.ngram.counts import TABLE, WEIGHTS, cells_of
from drafters.ngram.entries import (
    CELLS,
    CERTAIN,
    CHANCE_BITS,
    COUNT_BITS,
    ENTRY,
    MAX_COUNT,
    contexts_in,
    keys_of,
)

# With a bundle's other files, this stays under 20 MB.
MAX_BYTES = 19_500_000


def build(contexts: np.ndarray, cells: np.ndarray, most_bytes: int = MAX_BYTES) -> np.ndarray:
    """Sorted entries, from the `cells` `[n, 6]` that followed `contexts` `[n, 6]`.

    If they are too many, those go that are least likely to be met again.
    """
    parts, worths = list[np.ndarray](), list[np.ndarray]()
    for pattern in (pattern for pattern, weights in WEIGHTS.items() if weights[TABLE]):
        parts.append(entries := _means(keys_of(contexts, pattern), cells))
        counts = entries["head"] & MAX_COUNT
        # Good and Turing's estimate of how often a context that was seen once will come again.
        again = 2 * (counts == 2).sum() / max(1, (counts == 1).sum())
        worths.append((counts - 1 + min(1, again)) * min(1, 5 * WEIGHTS[pattern][TABLE]))
    kept = np.argsort(-np.concatenate(worths), kind="stable")[: most_bytes // ENTRY.itemsize]
    entries = np.concatenate(parts)[kept]
    return entries[entries["head"].argsort(kind="stable")]


def rows_of(
    tokens: torch.Tensor, ids: torch.Tensor, logits: torch.Tensor
) -> tuple[np.ndarray, np.ndarray]:
    """`build`'s arguments for a text `[n]`, from top `ids` and `logits` `[m, k]` for its last m."""
    cells = cells_of(ids[:, :CELLS], logits[:, :CELLS])
    return contexts_in(tokens.numpy())[-1 - len(ids) : -1], cells.numpy()


def as_tensor(entries: np.ndarray) -> torch.Tensor:
    """Uint8 `[n, 32]`."""
    return torch.from_numpy(entries.view(np.uint8).reshape(-1, ENTRY.itemsize))


def entries_in(stored: torch.Tensor) -> np.ndarray:
    """The reverse of `as_tensor`."""
    if stored.dtype is not torch.uint8 or stored.shape[1:] != (ENTRY.itemsize,):
        raise ValueError("its n-gram table is not made of 32-byte entries")
    return stored.numpy().view(ENTRY).ravel()


def check_tokens(entries: np.ndarray, vocabulary: int) -> None:
    """A drafted token past the vocabulary would end a server's pass."""
    cells = entries["cells"]
    if cells.min(initial=0) < 0 or cells.max(initial=0) >> CHANCE_BITS >= vocabulary:
        raise ValueError(f"its n-gram table has tokens outside the vocabulary of {vocabulary}")


def _means(keys: np.ndarray, cells: np.ndarray) -> np.ndarray:
    distinct, owners, counts = np.unique(keys, return_inverse=True, return_counts=True)
    pairs = owners[:, None] << 32 | cells >> CHANCE_BITS
    pairs, places = np.unique(pairs.ravel(), return_inverse=True)
    owners = pairs >> 32
    chances = np.bincount(places, cells.ravel() & CERTAIN).astype(np.int64) // counts[owners]
    order = np.lexsort((-chances, owners))
    ranks = np.arange(len(order)) - owners.searchsorted(owners)
    is_kept = (ranks < CELLS) & (chances[order] > 0)
    entries, kept = np.zeros(len(distinct), ENTRY), order[is_kept]
    entries["head"] = distinct << np.uint64(COUNT_BITS) | counts.clip(max=MAX_COUNT).astype("u8")
    tokens = pairs[kept] & 0xFFFFFFFF
    entries["cells"][owners[kept], ranks[is_kept]] = tokens << CHANCE_BITS | chances[kept]
    return entries
