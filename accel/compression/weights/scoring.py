"""The KL of a written checkpoint to its source, with one matrix in memory at a time."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from accel.compression.weights.dense_checkpoint import DenseCheckpoint
from accel.compression.weights.products import dense_product, packed_product
from accel.compression.weights.streamed import Call, Product, StreamedModel
from accel.config.weights import WeightSettings
from accel.io.checkpoint import Checkpoint
from accel.io.packing_config import PackingConfig
from accel.runtime.packed_weights import PackedFiles
from accel.utils.progress import Progress

# Wider weights lose less than 8-bit activations do, so those are not tried.
MOST_BITS_FOR_8 = 6


def scored(
    folder: Path,
    source: DenseCheckpoint,
    packing: PackingConfig,
    text: torch.Tensor,
    device: torch.device,
    progress: Progress,
) -> PackingConfig:
    """`packing` with the `kl` and `activation_kl` of each width, on `text` `[rows, tokens]`."""
    place, widths = (device, torch.float32), packing.widths[::-1] or (None,)
    streamed, paths = StreamedModel(source, *place), Checkpoint("", folder).weight_files()
    progress("Scoring", 0, len(widths))
    expected = predictions(streamed, text, lambda name: dense_product(source, name, *place))

    def packed(width: int | None, has_8_bits: bool) -> list[torch.Tensor]:
        files = PackedFiles(paths, packing.resolved(WeightSettings(width, activation_bits=16)))
        return predictions(
            streamed, text, lambda name: packed_product(source, files, name, *place, has_8_bits)
        )

    kl, added = {}, {}
    for done, width in enumerate(widths, 1):
        actual, setting = packed(width, False), str(width or "all")
        kl[setting] = mean_kl(expected, actual)
        if (width or 0) <= MOST_BITS_FOR_8:
            added[setting] = mean_kl(actual, packed(width, True))
        progress("Scoring", done, len(widths))
    return replace(packing, kl=kl, activation_kl=added)


def predictions(
    streamed: StreamedModel, text: torch.Tensor, product_of: Callable[[str], Product]
) -> list[torch.Tensor]:
    """The log-probabilities `[tokens, vocabulary]` of each row of `text` `[rows, tokens]`."""
    found: list[torch.Tensor] = []

    def visit(name: str, calls: dict[int, Call]) -> Callable[[int, Call], torch.Tensor]:
        product = product_of(name)
        return lambda index, call: product(call)

    streamed.in_lockstep(
        text.split(1), visit, lambda index, logits: found.append(logits[0].float().log_softmax(1))
    )
    return found


def mean_kl(expected: list[torch.Tensor], actual: list[torch.Tensor]) -> float:
    """Of lists of log-probabilities `[tokens, vocabulary]`. A NaN counts as a ruinous KL."""
    pairs = zip(expected, actual, strict=True)
    parts = (x for p, q in pairs for x in zip(p.split(64), q.split(64), strict=True))
    kl = torch.cat([(p.exp() * (p - q)).where(p > -torch.inf, 0).sum(1) for p, q in parts]).mean()
    return round(max(0.0, float(kl.nan_to_num(99, 99))), 5)
