"""Which tokens a cache holds, and at which positions."""

from array import array
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from kvcache.trees import Paths, is_in_place
from quant.transfers import Download, upload

# Embeddings are hashed in slices, since that takes 8 bytes for each of their numbers.
_HASHED_ROWS = 1024


class TokenLog:
    """Each sequence's real tokens. Entries past the store's length are stale.

    A token that came as an embedding has a negative hash of it in place of an id.
    """

    def __init__(self) -> None:
        self._rows: list[tuple[array[int], array[int]]] = []
        # A step must not wait for its tokens to come back from a GPU.
        self._pending: deque[tuple[list[int], list[int], Download]] = deque()

    def write(self, lengths: Sequence[int], counts: Sequence[int], tokens: torch.Tensor) -> None:
        """Writes `counts` of `tokens_of` after each row's `lengths`. Empty ones start afresh."""
        self._pending.append((list(lengths), list(counts), Download(tokens)))
        self._catch_up(waits=False)

    def read(self, sequence: int, length: int) -> np.ndarray:
        """`[2, length]`: the ids and the positions."""
        self._catch_up(waits=True)
        return np.array([logged[:length] for logged in self._rows[sequence]], np.int64)

    def keep_paths(self, starts: Sequence[int], paths: Paths) -> None:
        """Moves each path of the trees that were written at `starts` to the front."""
        if not all(map(is_in_place, paths)):
            self._catch_up(waits=True)
            for row, start, path in zip(self._rows, starts, paths, strict=True):
                for logged in row:
                    logged[start:] = array("q", [logged[start + slot] for slot in path])

    def select(self, sequences: Sequence[int]) -> None:
        self._catch_up(waits=True)
        rows = (self._rows[sequence] for sequence in sequences)
        self._rows = [(ids[:], positions[:]) for ids, positions in rows]

    def __getstate__(self) -> dict[str, Any]:
        self._catch_up(waits=True)
        return vars(self)

    def _catch_up(self, waits: bool) -> None:
        while self._pending and (waits or self._pending[0][2].is_ready):
            lengths, counts, download = self._pending[0]
            if not lengths:
                self._rows, lengths = [(array("q"), array("q")) for _ in counts], [0] * len(counts)
            tokens, start = download.tolist(), 0
            for row, length, count in zip(self._rows, lengths, counts, strict=True):
                for logged, new in zip(row, tokens, strict=True):
                    logged[length:] = array("q", new[start : start + count])
                start += count
            self._pending.popleft()


def tokens_of(model: Any, inputs: Mapping[str, Any], real: torch.Tensor | None) -> torch.Tensor:
    """`[2, tokens]`: a forward's ids and positions where `real` `[batch, columns]` is true."""
    ids, embeddings = inputs.get("input_ids"), inputs.get("inputs_embeds")
    # GPT-2 adds the embeddings of these to its input.
    types = inputs.get("token_type_ids")
    if embeddings is not None or types is not None:
        table = model.get_input_embeddings()
        embeddings = table(ids) if embeddings is None else embeddings.to(model.dtype)
        ids = hashes_of(embeddings if types is None else embeddings + table(types))
    assert ids is not None
    both = torch.stack((ids, inputs["position_ids"].to(ids.device).expand(ids.shape))).flatten(1)
    return both if real is None else both[:, cells_of(real, both.device)]


def cells_of(real: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`[tokens]`: the true entries of `real` `[batch, columns]`, counted along its rows."""
    return upload(real.cpu().flatten().nonzero()[:, 0], device)


def hashes_of(embeddings: torch.Tensor) -> torch.Tensor:
    """Negative int64 `[...]`, for `embeddings` `[..., hidden]`."""
    factors = np.random.default_rng(0).integers(2**62, size=embeddings.shape[-1]) * 2 + 1
    weights = upload(factors, embeddings.device)
    sums = [
        (rows.float().contiguous().view(torch.int32) * weights).sum(1)
        for rows in embeddings.detach().flatten(0, -2).split(_HASHED_ROWS)
    ]
    return (torch.cat(sums) | -(2**63)).view(embeddings.shape[:-1])
