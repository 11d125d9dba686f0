"""Splits transformers' batched logits processors by row, since rows advance separately."""

import copy
from typing import Any

import torch
import transformers

# These keep no state, and treat every row alike.
_SHARED = (
    "EpsilonLogitsWarper",
    "EtaLogitsWarper",
    "ExponentialDecayLengthPenalty",
    "ForcedBOSTokenLogitsProcessor",
    "ForcedEOSTokenLogitsProcessor",
    "InfNanRemoveLogitsProcessor",
    "LogitNormalization",
    "MinLengthLogitsProcessor",
    "MinNewTokensLengthLogitsProcessor",
    "MinPLogitsWarper",
    "NoBadWordsLogitsProcessor",
    "NoRepeatNGramLogitsProcessor",
    "SequenceBiasLogitsProcessor",
    "SuppressTokensAtBeginLogitsProcessor",
    "SuppressTokensLogitsProcessor",
    "TemperatureLogitsWarper",
    "TopHLogitsWarper",
    "TopKLogitsWarper",
    "TopPLogitsWarper",
    "TypicalLogitsWarper",
)
_PER_ROW = ("PrefixConstrainedLogitsProcessor", "RepetitionPenaltyLogitsProcessor")
# Exact types, since a subclass may add state.
_KNOWN = {getattr(transformers.generation.logits_process, name) for name in _SHARED + _PER_ROW}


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
    if isinstance(skipped := getattr(processor, "prompt_ignore_length", None), torch.Tensor):
        processor = copy.copy(processor)
        processor.prompt_ignore_length = skipped[row : row + 1]
    return processor
