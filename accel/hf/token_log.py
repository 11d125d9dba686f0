"""Which tokens a cache holds, and at which positions."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

# Embeddings are hashed in slices, since that takes 8 bytes for each of their numbers.
_HASHED_ROWS = 1024


class TokenLog:
    """Each sequence's real tokens. Entries past the store's length are stale.

    A token that came as an embedding has a negative hash of it in place of an id.
    """

    def __init__(self) -> None:
        self._rows: list[tuple[array[int], array[int]]] = []

    def write(
        self, lengths: Sequence[int], counts: Sequence[int], ids: list[int], positions: list[int]
    ) -> None:
        """Writes `counts` new tokens after each row's `lengths`. Empty `lengths` start afresh."""
        if not lengths:
            self._rows, lengths = [(array("q"), array("q")) for _ in counts], [0] * len(counts)
        start = 0
        for row, length, count in zip(self._rows, lengths, counts, strict=True):
            for logged, new in zip(row, (ids, positions), strict=True):
                logged[length:] = array("q", new[start : start + count])
            start += count

    def read(self, sequence: int, length: int) -> np.ndarray:
        """`[2, length]`: the ids and the positions."""
        return np.array([logged[:length] for logged in self._rows[sequence]], np.int64)

    def select(self, sequences: Sequence[int]) -> None:
        rows = (self._rows[sequence] for sequence in sequences)
        self._rows = [(ids[:], positions[:]) for ids, positions in rows]


def tokens_of(
    model: Any, inputs: Mapping[str, Any], real: torch.Tensor | None
) -> tuple[list[int], list[int]]:
    """The ids and positions of a forward's inputs where `real` `[batch, columns]` is true."""
    ids, embeddings = inputs.get("input_ids"), inputs.get("inputs_embeds")
    # GPT-2 adds the embeddings of these to its input.
    types = inputs.get("token_type_ids")
    if embeddings is not None or types is not None:
        table = model.get_input_embeddings()
        embeddings = table(ids) if embeddings is None else embeddings.to(model.dtype)
        ids = hashes_of(embeddings if types is None else embeddings + table(types))
    assert ids is not None
    parts = (ids, inputs["position_ids"].expand(ids.shape))
    kept = (part.flatten() if real is None else part[real.to(part.device)] for part in parts)
    return next(kept).tolist(), next(kept).tolist()


def hashes_of(embeddings: torch.Tensor) -> torch.Tensor:
    """Negative int64 `[...]`, for `embeddings` `[..., hidden]`."""
    factors = np.random.default_rng(0).integers(2**62, size=embeddings.shape[-1]) * 2 + 1
    weights = torch.from_numpy(factors).to(embeddings.device)
    sums = [
        (rows.float().contiguous().view(torch.int32) * weights).sum(1)
        for rows in embeddings.detach().flatten(0, -2).split(_HASHED_ROWS)
    ]
    return (torch.cat(sums) | -(2**63)).view(embeddings.shape[:-1])
