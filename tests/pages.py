"""Layers whose pages are shuffled and poisoned, and a dense model of attention."""

import itertools

import torch

from kvcache.kernels import write
from kvcache.layer import Batch, Layer
from kvcache.quantization.basis import Basis, Drift, Transform
from kvcache.quantization.codecs import pages_for


def random_transform(heads, dim, value_dim=None, drift=None):
    """`drift` is the steps of a drift, and the pages in each."""

    def basis(dim):
        rotation = torch.linalg.qr(torch.randn(heads, dim, dim)).Q
        stretch = 0.7 + 0.6 * torch.rand(dim)
        return Basis.of(torch.randn(heads, dim) / 2, rotation * stretch, rotation / stretch)

    return Transform(
        basis(dim),
        basis(value_dim or dim),
        drift=drift and Drift(torch.randn(drift[0], heads, dim), drift[1]),
    )


def buffers(layer):
    return [
        part.data for part in (layer.keys, layer.values, layer.residual_keys, layer.residual_values)
    ]


class Paged:
    """Sequences in one layer. Unwritten bytes are 0xFF, which is NaN in every float type."""

    def __init__(self, spec, sequences, tokens):
        columns = max(1, pages_for(tokens))
        pages = sequences * spec.heads * columns
        self.residuals = torch.randperm(sequences, dtype=torch.int32)
        self.layer = Layer(spec, self.residuals.device)
        self.layer.grow(pages, sequences)
        for data in buffers(self.layer):
            data.fill_(0xFF)
        self.table = torch.randperm(pages, dtype=torch.int32).view(sequences, spec.heads, columns)
        self.lengths = torch.zeros(sequences, spec.heads, dtype=torch.int32)

    def batch(self, counts):
        offsets = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)
        return Batch(
            self.table,
            self.lengths,
            offsets,
            torch.zeros_like(self.lengths),
            self.residuals,
            max(counts),
            # Only a drift reads these.
            37 * self.residuals + 5,
        )

    def append(self, counts, keys=None, values=None):
        """Writes new tokens, random unless given, and returns their batch."""
        spec, batch = self.layer.spec, self.batch(counts)
        keys = torch.randn(sum(counts), spec.heads, spec.dim) if keys is None else keys
        values = torch.randn(*keys.shape[:2], spec.value_dim) if values is None else values
        write(self.layer, batch, keys, values)
        self.lengths = self.lengths + batch.offsets.diff()[:, None]
        return batch


def dense_attention(queries, keys, values, scale, window=None, chunk=None, softcap=0, sinks=None):
    """The last tokens of one sequence attend causally. Each is `[tokens, its heads, dim]`."""
    group = queries.shape[1] // keys.shape[1]
    keys, values = (x.double().repeat_interleave(group, 1) for x in (keys, values))
    age = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
    hidden = (age < 0) | (age >= (window or len(keys)))
    logits = torch.einsum("qhd,khd->hqk", queries.double(), keys) * scale
    if chunk:
        hidden |= age > torch.arange(len(keys) - len(queries), len(keys))[:, None] % chunk
    logits = (softcap * (logits / softcap).tanh() if softcap else logits).masked_fill(
        hidden, -torch.inf
    )
    if sinks is not None:
        logits = torch.cat((logits, sinks.view(-1, 1, 1).expand(-1, len(queries), 1)), -1)
    weights = logits.softmax(-1)[..., : len(keys)]
    return torch.einsum("hqk,khd->qhd", weights, values).float()
