"""Transformers' float32, for a model that would take too much memory in that dtype."""

from contextlib import suppress
from typing import Any

import torch

from accel.compression.weights.dense_checkpoint import DenseCheckpoint
from accel.compression.weights.products import dense_product
from accel.compression.weights.streamed import StreamedModel
from accel.errors import AccelError
from bench.core.candidates import Candidate, load_reference
from bench.core.devices import CPU

# Above this size of its files, a model is not worth holding in float32 for a few long passes.
MOST_LOADED_BYTES = 1 << 30


def load_for_passages(candidate: Candidate) -> Any:
    """As `load_reference`, but it may be fit only for whole passages without a cache."""
    stored = sum(path.stat().st_size for path in candidate.checkpoint.weight_files())
    if candidate.device == CPU and stored > MOST_LOADED_BYTES:
        # A model that cannot be packed cannot be streamed either.
        with suppress(AccelError):
            return streamed_float32(DenseCheckpoint(candidate.checkpoint, packs_layers=True))
    return load_reference(candidate)


def streamed_float32(source: DenseCheckpoint) -> Any:
    """The stock model, which widens each matrix from the mapped file whenever it uses it."""
    streamed = StreamedModel(source, CPU, torch.float32)
    streamed.product = lambda call: dense_product(source, call.name, CPU, torch.float32)(call)
    return streamed.model
