"""A host's pages, as `drafters.self_drafting.target.Pages`."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F

from drafters.dflash.shape import Angles
from kvcache.kernels import attend_partly, decode_layer
from kvcache.layer import Batch, Layer
from quant.kernels.decoder import Decoder
from quant.transfers import upload


@dataclass
class LentPages:
    """`operands` gives a layer's pages and the batch that the host has opened.

    Attributes:
        sequences: each row's index in that batch, rising.
        firsts, counts: as in `part`.
    """

    operands: Callable[[int], tuple[Layer, Batch]]
    sequences: Sequence[int]
    positions: Sequence[int]
    firsts: Sequence[int] = ()
    counts: Sequence[int] = ()
    # Most layers share a batch. Each entry keeps the host's alive, so that its id stays its own.
    _batches: dict[int, tuple[Batch, Batch]] = field(default_factory=dict)

    def part(self, firsts: Sequence[int], counts: Sequence[int]) -> "LentPages":
        return LentPages(self.operands, self.sequences, self.positions, firsts, counts)

    def attend(
        self, layer: int, queries: torch.Tensor, scale: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        pages, batch = self._operands(layer)
        if (dim := queries.shape[2]) != pages.spec.dim:
            queries = F.pad(queries, (0, pages.spec.dim - dim))
        out, log_sums = attend_partly(pages, batch, queries, scale, written=False)
        return out[..., :dim], log_sums

    def run(self, layer: int, decoder: Decoder, x: torch.Tensor, angles: Angles) -> torch.Tensor:
        return decode_layer(decoder, *self._operands(layer), x, angles[0], angles[1])

    def _operands(self, layer: int) -> tuple[Layer, Batch]:
        pages, whole = self.operands(layer)
        if not self.counts:
            return pages, whole
        if id(whole) not in self._batches:
            self._batches[id(whole)] = whole, self._narrowed(whole)
        return pages, self._batches[id(whole)][1]

    def _narrowed(self, whole: Batch) -> Batch:
        firsts, counts = ([0] * len(whole.lengths) for _ in range(2))
        for sequence, first, count in zip(self.sequences, self.firsts, self.counts, strict=True):
            firsts[sequence], counts[sequence] = first, count
        device, lengths = whole.lengths.device, whole.lengths
        if any(firsts):
            lengths = lengths + upload(firsts, device, torch.int32)[:, None]
        offsets = upload([0, *itertools.accumulate(counts)], device, torch.int32)
        return replace(
            whole, lengths=lengths, offsets=offsets, max_tokens=max(counts), counts=counts
        )
