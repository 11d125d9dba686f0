"""The scans to compare with. They share Fathom's codes and kernel, and read other bit planes."""

from collections.abc import Callable

import torch

from kvcache import kernels
from kvcache.layer import LayerSpec
from kvcache.quantization import planes
from kvcache.sparse.index import KeyIndex, KeyReader
from kvcache.sparse.methods.fathom import Fathom

CHANNEL_BITS = planes.PLANES + planes.SCALE_BITS

# Takes queries `[heads, group, dim]`, variances `[heads, dim]` and bits, as `water_fill` does.
Plan = Callable[[torch.Tensor, torch.Tensor, float], torch.Tensor]


def whole_channels(importance: torch.Tensor, bits: float) -> torch.Tensor:
    """All planes of the most important channels `[heads, dim]` that fit into `bits`."""
    best = importance.topk(min(importance.shape[1], int(bits / CHANNEL_BITS))).indices
    return torch.zeros_like(importance, dtype=torch.uint8).scatter_(1, best, planes.PLANES)


def sparq(queries: torch.Tensor, variances: torch.Tensor, bits: float) -> torch.Tensor:
    """SparQ (arXiv 2312.04985): the channels in which this query is largest."""
    return whole_channels(queries.abs().sum(1), bits)


def loki(queries: torch.Tensor, variances: torch.Tensor, bits: float) -> torch.Tensor:
    """Loki (arXiv 2406.02542): the leading channels of a principal basis."""
    return whole_channels(variances, bits)


def double_sparsity(queries: torch.Tensor, keys: torch.Tensor) -> Plan:
    """Double Sparsity (arXiv 2408.07092): fixed channels, from samples `[n, heads, dim]`."""
    importance = queries.abs().mean(0) * keys.abs().mean(0)
    return lambda queries, variances, bits: whole_channels(importance, bits)


def bits_read(depths: torch.Tensor) -> float:
    """The bits of each key that the kernel reads, given `depths` `[heads, dim]`."""
    return 8 * float(planes.run_bytes(depths).sum()) / len(depths) / planes.SEGMENT


class PlannedIndex(Fathom):
    """Follows `plan` at `bits`, and records how many bits it has `read`."""

    plan: Plan
    bits: float
    read: float

    def best(
        self, queries: torch.Tensor, tokens: range, count: int, read: KeyReader
    ) -> torch.Tensor:
        rotated = self.basis.queries(queries)
        depths = self.plan(rotated, self.basis.variances, self.bits)
        self.read = bits_read(depths)
        return kernels.scan(self.store, rotated, depths, self.bits, tokens, count)


class ExactIndex(KeyIndex):
    """Exact top-k on the full keys: the upper bound for any scan."""

    @staticmethod
    def bytes_for(tokens: int, spec: LayerSpec) -> int:
        return 1

    def extend(self, end: int, read: KeyReader, device: torch.device) -> None:
        pass

    def best(
        self, queries: torch.Tensor, tokens: range, count: int, read: KeyReader
    ) -> torch.Tensor:
        keys = read(torch.arange(tokens.start, tokens.stop, dtype=torch.int32))
        scores = queries @ keys.permute(1, 2, 0)
        return (scores.topk(count, sorted=False).indices + tokens.start).int()
