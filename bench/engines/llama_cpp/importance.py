"""The importance matrix that llama.cpp's quantizer weighs its errors by.

As in `llama-imatrix`, it is the mean square of each input of the layers' matrices, in the dense
model and over chunks of 512 tokens.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from accel.compression.weights.calibration import compute_dtype
from accel.compression.weights.dense_checkpoint import DenseCheckpoint
from accel.compression.weights.products import dense_product
from accel.compression.weights.streamed import Call, StreamedModel
from accel.compression.weights.text import rows_of
from accel.config.model import LoadOptions
from accel.data import corpus
from accel.data.prompts import as_paragraphs
from accel.data.samples import Sample
from accel.errors import AccelError
from accel.hf import loading
from accel.hf.generation import with_plain_generation
from accel.io.checkpoint import Checkpoint
from accel.utils.progress import Progress
from bench.core.devices import CPU
from bench.core.disk_cache import Tensors
from bench.core.rounding import rounded_copy

# A mean square settles much sooner than a whole second moment does.
TOKENS, CHUNK_TOKENS = 8192, 512
# Two texts overlap if they share more than this part of either's runs of so many words.
MOST_SHARED, RUN_WORDS = 0.05, 12


def check_held_out(samples: Sequence[Sample], scored: Iterable[tuple[str, str]]) -> None:
    """`scored` has the name and the text of all that KL is measured on."""
    texts = (sample.text or as_paragraphs(sample.messages, sample.tools) for sample in samples)
    own = {run for text in texts for run in _runs(text)}
    for name, text in scored if own else ():
        runs = set(_runs(text))
        if len(own & runs) > MOST_SHARED * min(len(own), len(runs)):
            raise AccelError(f"--imatrix-data overlaps {name}, which is scored; give other text")


def _runs(text: str) -> Iterator[int]:
    words = text.split()
    return (hash(tuple(words[at : at + RUN_WORDS])) for at in range(len(words) - RUN_WORDS + 1))


def chunks(checkpoint: Checkpoint, samples: Sequence[Sample], progress: Progress) -> torch.Tensor:
    """`[chunks, tokens]`. The model writes what the samples lack."""
    writer = partial(_writer, checkpoint, progress)
    tokenizer, context = checkpoint.tokenizer, checkpoint.model_spec.context
    sequences = corpus.training_sequences(
        writer, tokenizer, samples, context, TOKENS, progress, is_varied=True
    )
    length = min(CHUNK_TOKENS, context)
    return rows_of(sequences, tokenizer, length, sum(map(len, sequences)) // length)


def _writer(checkpoint: Checkpoint, progress: Progress) -> Any:
    """A 4-bit copy, as for accel's own calibration, so that neither has the better text."""
    fast: LoadOptions = {"kv": "int4", "activation_bits": 8, "device": CPU}
    model = loading.load(rounded_copy(checkpoint, "int4", CPU, progress), None, fast)
    return with_plain_generation(model, checkpoint.tokenizer)


def mean_squares(source: DenseCheckpoint, rows: torch.Tensor, progress: Progress) -> Tensors:
    """`[inputs]` for each of the layers' matrices, on `rows` `[chunks, tokens]`."""
    dtype, found = compute_dtype(CPU), Tensors()

    def visit(name: str, calls: dict[int, Call]) -> Callable[[int, Call], torch.Tensor] | None:
        if name == source.head:
            return None
        if name in source.linears:
            squares = [call.x.float().square().mean(0) for call in calls.values()]
            found[f"{name}.weight"] = torch.stack(squares).mean(0)
            progress("Making the importance matrix", len(found), len(source.linears))
        product = dense_product(source, name, CPU, dtype)
        return lambda index, call: product(call)

    StreamedModel(source, CPU, dtype).in_lockstep(rows.split(1), visit)
    return found
