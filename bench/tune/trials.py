"""The measurements that `tune` makes of a loaded mix."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from accel.hf.model import runtime_of
from bench.core import devices, timing
from bench.core.log_probs import Passage, continued, prefilled
from bench.engines.decoding import Generating
from bench.quality import needles
from bench.tune.mixes import Mix
from bench.tune.text import SCORED, Case

ROUNDS = 11
# All rounds and the warm-up end within the context.
ROUND_TOKENS = (SCORED - 1) // (ROUNDS + 1)


class Score(NamedTuple):
    """`log_probs` is `[scored, vocabulary]`, and `nbytes` has the weights and the whole cache."""

    log_probs: torch.Tensor
    recalled: list[bool]
    nbytes: int


class Reader:
    """A model prefilled with a case's history. Each measurement starts from a copy of its cache."""

    def __init__(self, model: Any, case: Case) -> None:
        self.model, self._case = model, case
        started = devices.clock(model.device)
        self._cache = prefilled(model, case.passage)
        self.prompt_seconds = devices.clock(model.device) - started

    def score(self) -> Score:
        passage, cache = self._case.passage, copy.deepcopy(self._cache)
        log_probs = continued(self.model, passage, cache)
        recalled = list(map(self._recalls, self._case.needles))
        return Score(log_probs, recalled, weight_bytes(self.model) + cache.nbytes)

    def engine(self) -> Generating:
        passage = self._case.passage
        ids = passage.ids[None, : passage.history + 1].to(self.model.device)
        return Generating(self.model, ids, copy.deepcopy(self._cache))

    def _recalls(self, needle: needles.Needle) -> bool:
        ids, history = self._case.passage.ids, self._case.passage.history
        asked = Passage(torch.cat([ids[:history], ids.new_tensor(needle.asked)]), history)
        return needles.is_recalled(continued(self.model, asked, copy.deepcopy(self._cache)), needle)


def weight_bytes(model: Any) -> int:
    """Those on the model's device, where a vision tower may not be."""
    eviction = runtime_of(model).parts.eviction
    scorer = eviction.policy.weights.values() if eviction else ()
    held = (*model.parameters(), *model.buffers(), *scorer)
    return sum(tensor.nbytes for tensor in held if tensor.device == model.device)


def time_readers(readers: Mapping[Mix, Reader]) -> dict[Mix, list[float]]:
    """Each mix's seconds per token, in each round."""
    # A GPU runs one untimed step in each round.
    tokens = ROUND_TOKENS - any(r.model.device.type == "cuda" for r in readers.values())
    timers = {str(mix): partial(r.engine().step_seconds, tokens) for mix, r in readers.items()}
    seconds = timing.in_turns(timers, ROUNDS)
    return {mix: seconds[str(mix)] for mix in readers}
