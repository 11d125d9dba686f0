"""Scores every engine on the same passages, against plain transformers in float32."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from accel.utils.progress import Progress
from bench.core import log_probs, passages
from bench.core.candidates import Candidate, check_length
from bench.core.disk_cache import DiskCache, Tensors
from bench.core.log_probs import Passage, cross_entropy
from bench.core.reference import load_for_passages
from bench.core.tracking import tracked
from bench.engines.llama_cpp.engine import Library
from bench.engines.llama_cpp.files import GgufFile
from bench.engines.llama_cpp.settings import Setting


class Case(NamedTuple):
    """`text` names where the passage is from."""

    text: str
    passage: Passage

    @property
    def key(self) -> object:
        return self.passage.ids.tolist(), self.passage.history, self.passage.position


class Score(NamedTuple):
    """`loss` is the cross-entropy above the reference's."""

    kl: float
    agreement: float
    loss: float
    kv_bytes: int | None = None


def cases_of(
    candidate: Candidate,
    texts: Mapping[str, str],
    count: int,
    history: int,
    scored: int,
    positions: Sequence[int] = (0,),
) -> list[Case]:
    checkpoint, length = candidate.checkpoint, history + scored
    check_length(checkpoint, max(positions) + length)
    return [
        Case(name, Passage(torch.tensor(ids), history, position))
        for name, text in texts.items()
        for ids in passages.cut(checkpoint.require_tokenizer(), name, text, count, length)
        for position in positions
    ]


class Scorer:
    """`cache` keeps the reference's predictions and llama.cpp's scores, but never accel's."""

    def __init__(
        self, candidate: Candidate, cases: Sequence[Case], cache: DiskCache, progress: Progress
    ) -> None:
        self.cases, self._cache, self._progress = cases, cache, progress
        load = functools.cache(functools.partial(load_for_passages, candidate))

        def predict(passage: Passage) -> Tensors:
            return {"log_probs": log_probs.plain_log_probs(load(), passage)}

        self._expected = [
            cache.tensors("float32", case.key, functools.partial(predict, case.passage))
            for case in tracked(cases, "KL, transformers float32", progress)
        ]

    def of_accel(self, name: str, model: Any) -> list[Score]:
        scores = []
        for index in tracked(range(len(self.cases)), f"KL, {name}", self._progress):
            actual, kv_bytes = log_probs.decoded_log_probs(model, self.cases[index].passage)
            scores.append(self._score(index, actual)._replace(kv_bytes=kv_bytes))
        return scores

    def of_llama_cpp(self, file: GgufFile) -> list[Score]:
        """With an F16 cache, and from position 0: its RoPE gives the same at any other."""
        with Library() as library:
            capacity = max(len(case.passage.ids) for case in self.cases)
            start = functools.cache(lambda: library.engine(file.path, Setting(), (), capacity))

            def score(index: int) -> Tensors:
                actual = start().log_probs(self.cases[index].passage)
                return {"score": torch.tensor(self._score(index, actual)[:3], dtype=torch.float64)}

            label, scores = f"KL, llama.cpp {file.kind}", []
            for index in tracked(range(len(self.cases)), label, self._progress):
                key = (file.path.name, library.version, self.cases[index].key)
                kept = self._cache.tensors("score", key, functools.partial(score, index))
                scores.append(Score(*kept["score"].tolist()))
        return scores

    def _score(self, index: int, actual: torch.Tensor) -> Score:
        expected, passage = self._expected[index]["log_probs"], self.cases[index].passage
        return Score(
            log_probs.mean_kl(expected, actual),
            float((expected.argmax(-1) == actual.argmax(-1)).float().mean()),
            cross_entropy(actual, passage) - cross_entropy(expected, passage),
        )
