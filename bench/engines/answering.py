"""Generates answers to a batch of prompts, greedily by default, and times the decode phase."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch

from accel.hf.model import runtime_of, stats
from bench.core.log_probs import Passage, decoded_log_probs, plain_log_probs
from bench.engines.stopwatch import Stopwatch
from drafters.base import Draft, Request, Source
from drafters.control.estimates import Estimates
from drafters.control.stats import DraftStats

Prompts = Sequence[Sequence[int]]


class AlwaysWrong:
    """The worst drafter: it confidently proposes a token that no answer contains."""

    def __init__(self, token: int) -> None:
        self._token = token

    def forget(self, row: int) -> None:
        pass

    def propose(self, requests: Mapping[int, Request]) -> dict[int, Draft]:
        return {row: Draft([self._token] * r.limit, [0.9] * r.limit) for row, r in requests.items()}


@dataclass(frozen=True)
class Answers:
    """`rows` include their EOS token, if they reached one. `passes` includes the prefill."""

    rows: list[list[int]]
    passes: int
    seconds_per_token: float
    seconds: float = 0.0
    drafts: DraftStats = field(default_factory=DraftStats)
    graph_passes: int = 0
    skipped_layers: float = 0.0


class Answering(Protocol):
    @property
    def device(self) -> torch.device: ...

    def answer(self, prompts: Prompts, tokens: int) -> Answers: ...


@dataclass(frozen=True)
class Answerer:
    """`reference` names the answerer whose output this one should give.

    Attributes:
        sources: accel's draft sources; None for a plain transformers model.
        options: for `generate`.
        ignores_cost: whether whole drafts are verified, whatever that does to the speed.
    """

    model: Any
    reference: str | None = None
    sources: dict[str, Source] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    ignores_cost: bool = False
    most_drafts: int | None = None

    @property
    def device(self) -> torch.device:
        return torch.device(self.model.device)

    def answer(self, prompts: Prompts, tokens: int) -> Answers:
        if self.sources is None:
            passes: list[None] = []
            with self.model.register_forward_hook(lambda *unused: passes.append(None)):
                answers = self._generate(prompts, tokens, self.options)
            return replace(answers, passes=len(passes))
        # Each run starts as a new process would, knowing neither the costs nor the hit rates.
        runtime = runtime_of(self.model)
        runtime.sources = self.sources
        runtime.estimates = Estimates(self.ignores_cost, self.most_drafts)
        answers, last = self._generate(prompts, tokens, self.options), stats(self.model)
        return replace(
            answers,
            passes=last.target_passes,
            drafts=last.drafts,
            graph_passes=last.graph_passes,
            skipped_layers=last.skipped_layers,
        )

    def _generate(self, prompts: Prompts, tokens: int, options: dict[str, Any]) -> Answers:
        """Leaves the passes uncounted."""
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts])
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        watch = Stopwatch(self.device)
        out = self.model.generate(
            ids.to(self.device),
            attention_mask=mask.to(self.device),
            max_new_tokens=tokens,
            streamer=watch,
            **{"do_sample": False} | options,
        )
        rows = [_up_to_eos(row, eos_tokens(self.model)) for row in out[:, width:].tolist()]
        timed = max(1, sum(map(len, rows)) - watch.first_tokens)
        return Answers(rows, 0, watch.seconds / timed, watch.seconds)

    def logit_gap(self, prompt: Sequence[int], answer: Sequence[int], rival: int) -> float:
        """How far this model prefers the answer's last token to `rival`."""
        passage = Passage(torch.tensor([*prompt, *answer[:-1]]), max(1, len(prompt) - 1))
        if self.sources is None:
            scores = plain_log_probs(self.model, passage)[-1]
        else:
            scores = decoded_log_probs(self.model, passage)[0][-1]
        return float(scores[answer[-1]] - scores[rival])


def seconds_per_token(answers: Mapping[str, Sequence[Answers]]) -> dict[str, list[float]]:
    """Each engine's value in each round."""
    return {name: [a.seconds_per_token for a in rounds] for name, rounds in answers.items()}


def in_graphs(rounds: Sequence[Answers]) -> float:
    """The share of the passes after the prompts' that replayed a CUDA graph."""
    steps = sum(answers.passes - 1 for answers in rounds)
    return min(1.0, sum(answers.graph_passes for answers in rounds) / steps) if steps else 1.0


def eos_tokens(model: Any) -> frozenset[int]:
    ends = model.generation_config.eos_token_id
    return frozenset([ends] if isinstance(ends, int) else ends or ())


def _up_to_eos(row: list[int], ends: frozenset[int]) -> list[int]:
    return next((row[: n + 1] for n, token in enumerate(row) if token in ends), row)
