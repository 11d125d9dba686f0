"""Spools training examples to temporary files, so that memory does not grow with the text."""

import mmap
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from tempfile import TemporaryFile, gettempdir
from typing import IO

import torch


def spooled(examples: Iterable[Sequence[torch.Tensor]]) -> list[torch.Tensor]:
    """Joins each part, `[layers, tokens, ...]`, along the tokens. The results are mmapped."""
    try:
        with ExitStack() as stack:
            files: list[IO[bytes]] = []
            rows = []
            for example in examples:
                rows = [part.transpose(0, 1).contiguous() for part in example]
                files = files or [stack.enter_context(TemporaryFile()) for _ in rows]
                for file, part in zip(files, rows, strict=True):
                    file.write(part.flatten().view(torch.uint8).numpy().data)
                    file.flush()
            maps = [mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) for file in files]
    except OSError as error:
        raise OSError(
            f"cannot keep the scorer's examples in {gettempdir()}: {error.strerror}; "
            "set TMPDIR to another folder"
        ) from error
    return [
        torch.frombuffer(data, dtype=like.dtype).view(-1, *like.shape[1:]).transpose(0, 1)
        for data, like in zip(maps, rows, strict=True)
    ]
