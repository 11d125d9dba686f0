"""The text that weights are calibrated, trained and scored on, as rows of equal length."""

import gc
import itertools
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from accel.compression.job import Job
from accel.compression.weights.dense_checkpoint import DenseCheckpoint
from accel.compression.weights.recipe import Recipe
from accel.compression.weights.workspace import Workspace, writing_in
from accel.compression.weights.writing import write_checkpoint
from accel.data import corpus
from accel.io import public_files, staging
from accel.io.checkpoint import Checkpoint

ROW_TOKENS = 512
HELD_OUT_TOKENS = 1024
# By default, so many tokens for each input of the widest matrix, within these limits.
TOKENS_PER_INPUT, LEAST_TOKENS, MOST_TOKENS = 16, 1024, 32768


def default_tokens(source: DenseCheckpoint) -> int:
    widest = max(source.matrix(name).shape[1] for name in (*source.linears, source.head))
    return min(max(TOKENS_PER_INPUT * widest, LEAST_TOKENS), MOST_TOKENS)


def text_for(
    job: Job, source: DenseCheckpoint, workspace: Workspace, tokens: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """At least `tokens` tokens, and others that are held out. Both are `[rows, length]`."""
    if not (saved := workspace.load("text")):
        tokenizer, context = job.checkpoint.tokenizer, job.checkpoint.model_spec.context
        length = min(ROW_TOKENS, context)
        held, rows = (-(-count // length) for count in (HELD_OUT_TOKENS, tokens))
        with ExitStack() as stack:
            writer = partial(load_writer, job, source, workspace.folder, stack)
            wanted = (held + rows) * length
            sequences = corpus.training_sequences(
                writer, tokenizer, job.samples, context, wanted, job.progress, is_varied=True
            )
        gc.collect()
        text = rows_of(sequences, tokenizer, length, held + rows)
        workspace.save("text", saved := {"text": text[:rows], "held_out": text[rows:].clone()})
    return saved["text"], saved["held_out"]


def rows_of(sequences: list[list[int]], tokenizer: Any, length: int, count: int) -> torch.Tensor:
    """`[count, length]`. Each row begins with a BOS, if the tokenizer's texts do."""
    first = tokenizer("a").input_ids[:1] if tokenizer else []
    start = first if tokenizer and first == [tokenizer.bos_token_id] else []
    stream = itertools.chain.from_iterable(sequences)
    rows = [[*start, *itertools.islice(stream, length - len(start))] for _ in range(count)]
    return torch.tensor(rows)


def load_writer(job: Job, source: DenseCheckpoint, place: Path, stack: ExitStack) -> Any:
    """A plainly rounded 4-bit copy. It writes faster than the source, which may not fit."""
    recipe = Recipe(weights="int4")
    with writing_in(place):
        folder = stack.enter_context(staging.scratch_folder(place)) / "writer"
        folder.mkdir()
        progress = partial(job.progress, "Packing a copy to write text")
        write_checkpoint(folder, source, recipe, lambda x: recipe.pack(source, [x])[x], progress)
        public_files.copy(job.checkpoint.tokenizer_files(), job.checkpoint.folder, folder)
    return job.load_writer(Checkpoint(job.checkpoint.name, folder))
