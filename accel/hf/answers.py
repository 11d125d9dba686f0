"""Generates the target's answers to a batch of prompts, as training examples for a drafter."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from accel.hf.aux_hidden import AuxHiddenStates
from accel.hf.cache import CACHE_KEYWORD
from accel.hf.forward import forward_ragged
from accel.hf.model import new_cache
from accel.hf.runtime import runtime_of
from drafters.train.examples import Example, top_logits
from kvcache.quantization.codecs import MAX_DECODE_TOKENS

# An answer ends once it repeats a run of this many tokens, since a loop teaches nothing.
LOOP_TOKENS = 48


@dataclass
class _Row:
    tokens: list[int]
    end: int
    generator: torch.Generator | None
    is_open: bool = True
    features: list[torch.Tensor] = field(default_factory=list)
    teacher: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)
    runs: set[tuple[int, ...]] = field(default_factory=set)

    def append(self, logits: torch.Tensor, ids: torch.Tensor, end_tokens: Sequence[int]) -> None:
        """Picks the next token from the top `ids` `[k]` and their `logits` `[k]`."""
        self.teacher.append((logits, ids))
        choice = logits.softmax(0).multinomial(1, generator=self.generator) if self.generator else 0
        token = int(ids[choice])
        self.tokens.append(token)
        run = tuple(self.tokens[-LOOP_TOKENS:])
        self.is_open = (
            token not in end_tokens and len(self.tokens) < self.end and run not in self.runs
        )
        self.runs.add(run)

    def example(self) -> Example:
        logits, ids = map(torch.stack, zip(*self.teacher, strict=True))
        features = torch.cat(self.features).cpu()
        return Example(torch.tensor(self.tokens), features, ids.int(), logits)


@torch.no_grad()
def answer(
    model: Any,
    prompts: Sequence[Sequence[int]],
    layer_ids: Sequence[int],
    max_tokens: int,
    draws: Sequence[torch.Generator | None] = (),
    on_step: Callable[[int], object] = lambda written: None,
) -> list[Example]:
    """Greedy answers, or sampled ones where `draws` has a generator. No padding is computed."""
    rows = [_Row(list(p), len(p) + max_tokens, d) for p, d in itertools.zip_longest(prompts, draws)]
    ends = model.generation_config.eos_token_id
    end_tokens = ends if isinstance(ends, list) else [ends]
    cache = new_cache(model)
    cache.store.preallocate([row.end for row in rows])
    with AuxHiddenStates(layer_ids, cache).on(model) as aux_hidden:
        # Prefill the common prefix, such as the template's system prompt, only once.
        if shared := _common_start([row.tokens[:-1] for row in rows]):
            runtime_of(model).body(
                torch.tensor([shared], device=model.device), **{CACHE_KEYWORD: cache}
            )
            cache.batch_select_indices([0] * len(rows))
            first = aux_hidden.take()[0].bfloat16()
            for row in rows:
                row.features.append(first)

        while any(row.is_open for row in rows):
            stored = cache.store.lengths or [0] * len(rows)
            blocks = [
                row.tokens[start : start + MAX_DECODE_TOKENS] if row.is_open else []
                for row, start in zip(rows, stored, strict=True)
            ]
            lasts = torch.tensor([len(block) for block in blocks if block]).cumsum(0) - 1
            lasts = lasts.to(model.device)
            logits = forward_ragged(model, cache, blocks, stored, logits_to_keep=lasts).logits[0]
            best = zip(*(part.cpu() for part in top_logits(logits.float())), strict=True)
            hidden = aux_hidden.take()
            for row, start, block, features in zip(rows, stored, blocks, hidden, strict=True):
                if not block:
                    continue
                row.features.append(features.bfloat16())
                scores, tokens = next(best)
                if start + len(block) == len(row.tokens):
                    row.append(scores, tokens, end_tokens)
            on_step(sum(len(row.teacher) for row in rows))
    return [row.example() for row in rows]


def _common_start(rows: Sequence[Sequence[int]]) -> list[int]:
    columns = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))
    return [column[0] for column in columns]
