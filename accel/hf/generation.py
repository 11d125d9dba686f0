"""The generation config of accel's own commands.

A checkpoint's may ask for beams, several answers or assisted decoding, none of which a calibration
or a benchmark wants. `accel.load` leaves it as it is.
"""

from collections.abc import Sequence
from typing import Any

from transformers import GenerationConfig

# Settings that a model's authors tune for good answers. The second group only affects sampling.
ANSWER_SETTINGS = (
    *("repetition_penalty", "no_repeat_ngram_size", "stop_strings"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
)
SAMPLING_SETTINGS = ("top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")


def with_plain_generation(model: Any, tokenizer: Any, kept: Sequence[str] = ()) -> Any:
    """Leaves the model only its special tokens and the `kept` settings.

    It stops at the tokenizer's end token too, since chat fine-tunes often change only that one.
    """
    stored, ends = model.generation_config, list[int]()
    for eos in (stored.eos_token_id, getattr(tokenizer, "eos_token_id", None)):
        ends += eos if isinstance(eos, list | tuple) else [] if eos is None else [eos]
    pads = (token for token in (stored.pad_token_id, *ends) if token is not None and token >= 0)
    model.generation_config = GenerationConfig(
        bos_token_id=stored.bos_token_id,
        eos_token_id=list(dict.fromkeys(ends)) or None,
        pad_token_id=next(pads, None),
        use_cache=True,
    )
    for name in kept:
        setattr(model.generation_config, name, getattr(stored, name, None))
    return model
