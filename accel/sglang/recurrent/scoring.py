"""Scores a prompt as decoding would, in a model with recurrent layers.

Only attention depends on where a prompt is cut into steps. So each attention layer takes all the
steps in turn, and the recurrent layers see one plain prefill, with its checkpoints.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from accel.sglang.rows import Rows, Use
from accel.sglang.scoring import Step


@contextmanager
def in_steps(backend: Any, steps: Sequence[Step]) -> Iterator[None]:
    """Patch our attention backend for one forward pass."""
    original, tokens = backend.attend, [token for step in steps for token in step.tokens]
    order = torch.tensor(tokens, device=backend.token_to_kv_pool.layers.device)
    parts = order.split([len(step.tokens) for step in steps])

    def attend(use: Use, rows: Rows, scale: float) -> torch.Tensor:
        assert rows.new
        (keys, values), outs = rows.new, []
        for step, part in zip(steps, parts, strict=True):
            backend.begin_step(step.mode, step.rows, step.lengths, step.counts)
            own = rows._replace(queries=rows.queries[part], new=(keys[part], values[part]))
            outs.append(original(use, own, scale))
        return torch.cat(outs)[order.argsort()]

    backend.attend = attend
    try:
        yield
    finally:
        del backend.attend
