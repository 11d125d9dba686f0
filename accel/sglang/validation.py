"""Refuses the requests that SGLang lets through, and that would raise inside its scheduler.

An exception there ends the server. These checks run before it, where a `ValueError` is a 400.
"""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
import torch
from sglang.srt.managers.io_struct import GenerateReqInput, SessionParams
from sglang.srt.runtime_context import get_memory, get_schedule, get_spec
from sglang.srt.sampling.sampling_params import SamplingParams

from accel.sglang.plan import Plan

# float16's range. A norm squares its input, and must not overflow.
LARGEST_EMBEDDING = 65504.0
# A logit is divided by the penalty, and then by a temperature of at least 1e-6, in float32.
SMALLEST_REPETITION_PENALTY = 1e-6
LARGEST_TEMPERATURE = 1e30

_SAMPLING_TYPES = {field.name: field.type for field in msgspec.structs.fields(SamplingParams)}
_SESSION_TYPES = {field.name: field.type for field in msgspec.structs.fields(SessionParams)}
# SGLang checks these itself, and accepts more types than it declares.
_UNTYPED = ("logit_bias", "custom_params", "watermark", "stop_token_ids", "use_remaining_context")
_SAMPLING_TYPES |= dict.fromkeys(_UNTYPED, Any)
# SGLang derives these. `is_normalized` would turn its own checks off.
for _name in ("stop_strs", "stop_regex_strs", "stop_str_max_len", "stop_regex_max_len"):
    del _SAMPLING_TYPES[_name]
del _SAMPLING_TYPES["is_normalized"]


def check_fields(manager: Any, request: Any, *args: Any, **kwargs: Any) -> None:
    """A hook. SGLang computes with these values before it checks their types."""
    if Plan.is_inherited() and isinstance(request, GenerateReqInput):
        request.sampling_params = _typed(request.sampling_params, _SAMPLING_TYPES, "sampling")
        if request.session_params:
            request.session_params = _typed(request.session_params, _SESSION_TYPES, "session")


def check_adapter_names(result: None, request: Any) -> None:
    """A hook on the whole request, before SGLang splits it and sets `lora_id` from its names."""
    if not Plan.is_inherited():
        return
    names = request.lora_path
    if request.lora_id is not None and not names:
        raise ValueError("lora_id is set by the server; name an adapter in lora_path")
    is_list = isinstance(names, list) and not request.is_single
    if is_list and len(names) < request.batch_size:
        raise ValueError(f"lora_path has {len(names)} names for {request.batch_size} prompts")
    if not all(isinstance(name, str | None) for name in (names if is_list else [names])):
        raise ValueError("lora_path must be one adapter's name for each prompt")


def check_tokenized(tokenized: Any, manager: Any, request: Any, *args: Any, **kwargs: Any) -> None:
    """A hook on the tokenized request, just before it goes to the scheduler."""
    if not Plan.is_inherited() or tokenized.mm_inputs is not None:
        return
    config = manager.model_config
    session = getattr(tokenized, "session_params", None)
    has_history = session is not None and session.id is not None
    if (embeddings := getattr(tokenized, "input_embeds", None)) is not None:
        if has_history:
            raise ValueError("input_embeds does not go with a session")
        _check_embeddings("input_embeds", embeddings, config)
    elif len(tokenized.input_ids):
        _check_ids("the prompt", tokenized.input_ids, config.token_id_vocab_size)
    elif not has_history:
        raise ValueError("the prompt is empty; it needs at least one token")
    if (overrides := tokenized.positional_embed_overrides) is not None:
        _check_embeddings("the embedding overrides", overrides.embeds, config)
    if isinstance(request, GenerateReqInput):
        _check_sampling(tokenized.sampling_params, config.token_id_vocab_size)
        _check_readouts(tokenized)


def batch_alike(original: Callable[..., Any], adder: Any, request: Any, **kwargs: Any) -> Any:
    """A hook. A batch's `input_embeds` cover all its tokens, so it cannot mix in token ids."""
    from sglang.srt.managers.scheduler_components.prefill_admission import AddReqResult

    first = adder.can_run_list[0] if adder.can_run_list else request
    if (first.input_embeds is None) != (request.input_embeds is None):
        return AddReqResult.OTHER
    return original(adder, request, **kwargs)


def _typed(given: dict[str, Any], types: dict[str, Any], kind: str) -> dict[str, Any]:
    typed = {}
    for name, value in given.items():
        if name not in types:
            raise ValueError(f"there is no {kind} parameter {name!r}")
        plain = value.item() if isinstance(value, np.generic) else value
        try:
            typed[name] = msgspec.convert(plain, types[name] | None, strict=False)
        except msgspec.ValidationError as error:
            raise ValueError(f"the {kind} parameter {name} is wrong: {error}") from None
    return typed


def _check_ids(name: str, ids: Sequence[int], vocabulary: int) -> None:
    # Python's `min` takes milliseconds on a long prompt, during which no reply is streamed.
    values = np.asarray(ids)
    if len(wrong := values[(values < 0) | (values >= vocabulary)]):
        raise ValueError(f"{name} has the token id {wrong[0]}; ids go from 0 to {vocabulary - 1}")


def _check_embeddings(name: str, embeddings: Any, config: Any) -> None:
    """`embeddings` should be `[tokens, hidden]`, as a tensor or as lists."""
    if config.hf_config.model_type == "gpt2":
        raise ValueError(f"SGLang's GPT-2 takes token ids only, not {name}")
    if not len(embeddings) or any(len(row) != config.hidden_size for row in embeddings):
        raise ValueError(f"{name} must be one or more rows of {config.hidden_size} numbers")
    if not (torch.as_tensor(embeddings).float().abs() <= LARGEST_EMBEDDING).all():
        raise ValueError(f"{name} must be finite, and at most {LARGEST_EMBEDDING:g} in size")


def _check_sampling(params: Any, vocabulary: int) -> None:
    if params.repetition_penalty < SMALLEST_REPETITION_PENALTY:
        raise ValueError(f"repetition_penalty must be at least {SMALLEST_REPETITION_PENALTY:g}")
    if params.temperature > LARGEST_TEMPERATURE:
        raise ValueError(f"temperature must be at most {LARGEST_TEMPERATURE:g}")
    if params.stream_interval is not None and params.stream_interval < 1:
        raise ValueError("stream_interval must be at least 1")


def _check_readouts(tokenized: Any) -> None:
    """The positions index one forward pass's tokens, which must therefore be the whole prompt."""
    if tokenized.token_indices_to_pool is None:
        return
    is_whole = get_memory().disable_radix_cache and get_schedule().chunked_prefill_size == -1
    if not is_whole or get_spec().speculative_algorithm:
        raise ValueError(
            "token_indices_to_pool needs a server with --disable-radix-cache and "
            "--chunked-prefill-size -1, and without drafts"
        )
