"""The engines that `speed` compares on a CPU, loaded once for all its tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from accel.io.checkpoint import Checkpoint
from accel.utils.progress import Progress
from bench.core import passages
from bench.core.results import Row
from bench.engines.llama_cpp.peers import Peers


@dataclass(frozen=True)
class Lineup:
    """`text` is a name and the text that the prompts are cut from.

    Attributes:
        models: accel's, by name.
        cells: by an engine's name, its KL and the size of its weights.
    """

    checkpoint: Checkpoint
    models: Mapping[str, Any]
    peers: Peers | None
    with_transformers: bool
    cells: Mapping[str, Row]
    text: tuple[str, str]
    rounds: int
    progress: Progress

    def prompts(self, count: int, tokens: int) -> torch.Tensor:
        """`[count, tokens]`."""
        tokenizer = self.checkpoint.require_tokenizer()
        return torch.tensor(passages.cut(tokenizer, *self.text, count, tokens))

    def described(self, rows: Sequence[Row]) -> list[Row]:
        return [row | self.cells.get(row["engine"], {}) for row in rows]
