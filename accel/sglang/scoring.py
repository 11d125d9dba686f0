"""Scores a prompt as decoding would, so that its log-probabilities show what the cache loses.

A prefill attends to its own tokens unquantized, and evicts only afterwards. So the tokens whose
logits a request needs go through the model in blocks, in decode mode, like verified drafts.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from sglang.srt.state_capturer.routed_experts import get_global_experts_capturer

from kvcache.layer import Mode
from kvcache.quantization.codecs import MAX_DECODE_TOKENS


class Step(NamedTuple):
    """One run of the model's layers, on a part of a prefill batch.

    Attributes:
        rows, lengths, counts: each request's row, its cached length and its number of new tokens.
        tokens: the new tokens' indices in the batch.
    """

    mode: Mode
    rows: list[int]
    lengths: list[int]
    counts: list[int]
    tokens: list[int]


def first_scored(request: Any) -> int | None:
    """The first position whose logits the request reads, if that is not the prompt's last."""
    if request.token_indices_to_pool is not None:
        first = min(request.token_indices_to_pool)
    elif request.return_logprob and request.logprob_start_len >= 0:
        first = request.logprob_start_len
    else:
        return None
    return int(first) if first < len(request.origin_input_ids) - 1 else None


def steps_of(batch: Any, decoded_from: Sequence[int | None]) -> list[Step]:
    """A prefill of each request's tokens before `decoded_from`, and then blocks of the others.

    Blocks end at multiples of their size, so evictions fall between them.
    """
    prefill, blocks = Step("prefill", [], [], [], []), list[Step]()
    offsets = itertools.accumulate(batch.extend_lens, initial=0)
    for request, length, count, first, offset in zip(
        batch.reqs, batch.prefix_lens, batch.extend_lens, decoded_from, offsets, strict=False
    ):
        end = length + count
        cut = end if first is None else min(max(first, length), end)
        inner = range(cut - cut % MAX_DECODE_TOKENS + MAX_DECODE_TOKENS, end, MAX_DECODE_TOKENS)
        pieces = list(itertools.pairwise((length, cut, *inner, end)))
        blocks += [Step("decode", [], [], [], []) for _ in pieces[1 + len(blocks) :]]
        for step, (start, stop) in zip((prefill, *blocks), pieces, strict=False):
            if start < stop:
                step.rows.append(request.kv.req_pool_idx)
                step.lengths.append(start)
                step.counts.append(stop - start)
                step.tokens.extend(range(offset + start - length, offset + stop - length))
    return [step for step in (prefill, *blocks) if step.rows]


@contextmanager
def in_steps(
    body: Any,
    method: str,
    steps: Sequence[Step],
    around: Callable[[Step], AbstractContextManager[None]],
) -> Iterator[None]:
    """Patch the body's method to run step by step. The LM head still sees a single forward pass."""
    original = getattr(body, method)
    # The instance's own forward, if it has one, takes the same arguments.
    names = list(inspect.signature(getattr(type(body), method)).parameters)[1:]
    setattr(body, method, functools.partial(_forward, original, names, steps, around))
    try:
        yield
    finally:
        setattr(body, method, original)


def is_in_steps(body: Any, method: str) -> bool:
    return getattr(getattr(body, method), "func", None) is _forward


def _forward(
    original: Callable[..., Any],
    names: Sequence[str],
    steps: Sequence[Step],
    around: Callable[[Step], AbstractContextManager[None]],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run `original` in steps. Its tensors are `[tokens, ...]`, and positions `[..., tokens]`."""
    given = dict(zip(names, args, strict=False)) | kwargs
    whole = {name: x for name, x in given.items() if isinstance(x, torch.Tensor)}
    tokens = [token for step in steps for token in step.tokens]
    order = torch.tensor(tokens, device=whole["positions"].device)
    capturer = get_global_experts_capturer()
    experts = capturer.device_cache.buffer if capturer and capturer.device_cache else None
    outputs, routes = [], []
    for step, part in zip(steps, order.split([len(step.tokens) for step in steps]), strict=True):
        rows = {k: x[..., part] if k == "positions" else x[part] for k, x in whole.items()}
        with around(step):
            output = original(**given | rows)
        # With a drafter, the aux hidden states come too.
        outputs.append([output[0], *output[1]] if isinstance(output, tuple) else [output])
        if experts is not None:
            routes.append(experts[: len(part)].clone())
    if experts is not None:
        experts[order] = torch.cat(routes)
    inverse = order.argsort()
    hidden, *aux = (torch.cat(parts)[inverse] for parts in zip(*outputs, strict=True))
    return (hidden, aux) if aux else hidden
