"""The target's answers to prompts, and its readings of text, as examples to draft from."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from accel.hf.aux_hidden import AuxHiddenStates
from accel.hf.cache import CACHE_KEYWORD
from accel.hf.forward import forward_ragged
from accel.hf.runtime import runtime_of
from drafters.train.examples import Example, top_logits
from kvcache.quantization.codecs import MAX_DECODE_TOKENS

# An answer ends once it repeats a run of this many tokens, since a loop teaches nothing.
LOOP_TOKENS = 48
# A CPU is compute-bound long before this, and more rows only make the last batch longer.
CPU_BATCH, GPU_BATCH = 64, 256
CACHE_BYTES = 8 << 30
# A text is read in chunks, whose logits are their largest tensor.
READ_TOKENS = 256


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


def batch_size(model: Any, sequence_tokens: int) -> int:
    row_bytes = 2 * runtime_of(model).model_spec.bfloat16_bytes(sequence_tokens)
    most = CPU_BATCH if model.device.type == "cpu" else GPU_BATCH
    return max(1, min(most, CACHE_BYTES // row_bytes))


@torch.no_grad()
def read(model: Any, ids: Sequence[int], start: int, layer_ids: Sequence[int]) -> Example:
    """A text that exists already, as if the model had written it from `start` on."""
    tokens, cache, best = torch.tensor(ids), runtime_of(model).empty_cache(), []
    with AuxHiddenStates(layer_ids, cache).on(model) as aux_hidden:
        for chunk in tokens[:-1].to(model.device).split(READ_TOKENS):
            best.append(top_logits(model(chunk[None], **{CACHE_KEYWORD: cache}).logits[0].float()))
        features = aux_hidden.take()[0].bfloat16().cpu() if layer_ids else torch.empty(0)
    logits, top = (torch.cat(parts)[start - 1 :].cpu() for parts in zip(*best, strict=True))
    return Example(tokens, features, top.int(), logits)


@torch.no_grad()
def answer(
    model: Any,
    prompts: Sequence[Sequence[int]],
    layer_ids: Sequence[int],
    max_tokens: int,
    draws: Sequence[torch.Generator | None] = (),
    on_step: Callable[[int], object] = lambda written: None,
    is_over: Callable[[int], bool] = lambda written: False,
) -> list[Example]:
    """Greedy answers, or sampled ones where `draws` has a generator. No padding is computed.

    Both callbacks get the tokens written. Once `is_over`, the answers that have begun are returned.
    """
    rows = [_Row(list(p), len(p) + max_tokens, d) for p, d in itertools.zip_longest(prompts, draws)]
    ends = model.generation_config.eos_token_id
    end_tokens = ends if isinstance(ends, list) else [ends]
    cache = runtime_of(model).empty_cache()
    cache.store.preallocate([row.end for row in rows])
    with AuxHiddenStates(layer_ids, cache).on(model) as aux_hidden:
        # Prefill the common prefix, such as the template's system prompt, only once.
        if shared := _common_start([row.tokens[:-1] for row in rows]):
            runtime_of(model).body(
                torch.tensor([shared], device=model.device), **{CACHE_KEYWORD: cache}
            )
            cache.batch_select_indices([0] * len(rows))
            first = aux_hidden.take()[0].bfloat16() if layer_ids else torch.empty(0)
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
            hidden = aux_hidden.take() if layer_ids else [torch.empty(0)] * len(rows)
            for row, start, block, features in zip(rows, stored, blocks, hidden, strict=True):
                if not block:
                    continue
                row.features.append(features.bfloat16())
                scores, tokens = next(best)
                if start + len(block) == len(row.tokens):
                    row.append(scores, tokens, end_tokens)
            on_step(written := sum(len(row.teacher) for row in rows))
            if is_over(written):
                break
    return [row.example() for row in rows if row.teacher]


def _common_start(rows: Sequence[Sequence[int]]) -> list[int]:
    columns = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))
    return [column[0] for column in columns]
