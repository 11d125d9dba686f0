"""Cuts a prefill where a chunked window starts anew, since the kernels take one chunk at a time."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from kvcache.layer import Batch
from quant.transfers import upload


def pieces_of(
    batch: Batch, lengths: Sequence[int], counts: Sequence[int], size: int
) -> Iterator[tuple[Batch, torch.Tensor]]:
    """Batches in which no sequence crosses a multiple of `size`, each with its tokens `[n]`.

    `lengths` and `counts` are each sequence's stored and new tokens.
    """
    device, done = batch.table.device, [0] * len(counts)
    firsts = list(itertools.accumulate(counts, initial=0))
    while done != list(counts):
        taken = [
            min(count - before, size - (length + before) % size)
            for length, count, before in zip(lengths, counts, done, strict=True)
        ]
        starts = [first + before for first, before in zip(firsts, done, strict=False)]
        tokens = [n for at, count in zip(starts, taken, strict=True) for n in range(at, at + count)]
        piece = replace(
            batch,
            lengths=batch.lengths + upload(done, device, torch.int32)[:, None],
            offsets=upload(list(itertools.accumulate(taken, initial=0)), device, torch.int32),
            max_tokens=max(taken),
            counts=taken,
            has_history=batch.has_history or any(done),
        )
        yield piece, upload(tokens, device, torch.long)
        done = [before + count for before, count in zip(done, taken, strict=True)]
