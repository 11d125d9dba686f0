"""What transformers' logits processors read, so that they can serve rows at different lengths."""

import copy
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
import transformers

# All of these keep no state. The first read only the scores.
_OF_SCORES = (
    "EpsilonLogitsWarper",
    "EtaLogitsWarper",
    "InfNanRemoveLogitsProcessor",
    "LogitNormalization",
    "MinPLogitsWarper",
    "SuppressTokensLogitsProcessor",
    "TemperatureLogitsWarper",
    "TopHLogitsWarper",
    "TopKLogitsWarper",
    "TopPLogitsWarper",
    "TypicalLogitsWarper",
)
# These also read the length, and treat alike the lengths that have one value here.
_OF_LENGTH: dict[str, Callable[[Any, int], Hashable]] = {
    "ExponentialDecayLengthPenalty": lambda p, n: max(n, p.regulation_start),
    "ForcedBOSTokenLogitsProcessor": lambda p, n: n == 1,
    "ForcedEOSTokenLogitsProcessor": lambda p, n: n == p.max_length - 1,
    "MinLengthLogitsProcessor": lambda p, n: n < p.min_length,
    "MinNewTokensLengthLogitsProcessor": lambda p, n: (
        n - p.prompt_length_to_skip < p.min_new_tokens
    ),
    "SuppressTokensAtBeginLogitsProcessor": lambda p, n: n == p.begin_index,
}
# These read the tokens.
_OF_IDS: dict[str, Callable[[Any, int], Hashable]] = {
    "NoBadWordsLogitsProcessor": lambda p, n: _if_it_has_phrases(p, n),
    "NoRepeatNGramLogitsProcessor": lambda p, n: n,
    "SequenceBiasLogitsProcessor": lambda p, n: _if_it_has_phrases(p, n),
}
_GROUPS = _OF_LENGTH | _OF_IDS
_PENALTY = "RepetitionPenaltyLogitsProcessor"
# Exact types, since a subclass may add state.
_KNOWN = {
    getattr(transformers.generation.logits_process, name)
    for name in (*_OF_SCORES, *_GROUPS, _PENALTY, "PrefixConstrainedLogitsProcessor")
}


def may_run_ahead(processor: Any) -> bool:
    """Whether it may see any rows' slots together, and drafted tokens that will be rejected."""
    is_grammar = isinstance(processor, transformers.PrefixConstrainedLogitsProcessor)
    return type(processor) in _KNOWN and not is_grammar


def reads_ids(processor: Any) -> bool:
    if isinstance(processor, transformers.SequenceBiasLogitsProcessor):
        return bool(_if_it_has_phrases(processor, 1))
    return type(processor).__name__ in (*_OF_IDS, _PENALTY)


def grouping_of(processor: Any) -> Callable[[int], Hashable]:
    """Maps a slot's length to its group. A group shares a call, with ids padded to the longest."""
    if isinstance(processor, transformers.RepetitionPenaltyLogitsProcessor):
        # Repeating the last token makes no difference, unless that one is ignored.
        ignored = processor.prompt_ignore_length
        most = int(ignored.max()) if isinstance(ignored, torch.Tensor) else ignored or 0
        return lambda length: min(length, most + 1)
    return partial(_GROUPS.get(type(processor).__name__, lambda p, n: 0), processor)


def for_rows(processor: Any, rows: torch.Tensor | slice) -> Any:
    """The processor for a batch of these `rows` `[n]`."""
    if isinstance(ignored := getattr(processor, "prompt_ignore_length", None), torch.Tensor):
        processor = copy.copy(processor)
        processor.prompt_ignore_length = ignored[rows]
    return processor


def _if_it_has_phrases(processor: Any, length: int) -> int:
    return length * any(len(tokens) > 1 for tokens in processor.sequence_bias)


def first_unknown(processors: Any) -> str | None:
    """The name of a processor that cannot be applied to one row of a batch."""
    unknown = (processor for processor in processors if type(processor) not in _KNOWN)
    return next((getattr(p, "__name__", type(p).__name__) for p in unknown), None)


def for_each_row(processors: Any, rows: int) -> list[list[Any]]:
    if rows == 1:
        return [list(processors)]
    return [[_for_row(processor, row) for processor in processors] for row in range(rows)]


def _for_row(processor: Any, row: int) -> Any:
    if isinstance(processor, transformers.PrefixConstrainedLogitsProcessor):
        allowed, prompt = processor._prefix_allowed_tokens_fn, row // processor._num_beams
        return type(processor)(lambda _, ids: allowed(prompt, ids), 1)
    return for_rows(processor, slice(row, row + 1))
