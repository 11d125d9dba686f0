"""The base model's forward, on our cache.

It makes a `ForwardBatch`, which reaches our layers as the keyword `accel_batch`. It takes these
keywords:

- `accel_counts`: the input's one row holds that many new tokens of each cached sequence.
- `accel_is_prompt`: nobody reads the logits before the last, so the tokens may read each other
  exactly. Any other input goes through the cache as it would in decoding.
- `accel_observer`: an `Observer`.
"""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch

from accel.errors import AccelError
from accel.hf.cache import CACHE_KEYWORD, PagedCache
from accel.hf.runtime import ForwardBatch, Runtime
from accel.hf.stats import collector_of
from accel.hf.token_log import tokens_of
from kvcache.layer import Mode
from kvcache.quantization.codecs import MAX_DECODE_TOKENS
from kvcache.sparse.memory import NoRoomError

# Transformers hands a 4D mask on untouched, so with this one it builds none.
_NO_MASK = torch.empty(0, 0, 0, 0, device="cpu")
_PER_TOKEN_INPUTS = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")
_PER_LAYER_OUTPUTS = ("hidden_states", "router_logits")

_Stock: Any = object


def mark_prompt(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """A hook on the model with the head, which alone knows whose logits are read."""
    kept = keywords.get("logits_to_keep")
    if type(kept) is int and kept == 1:
        inputs = arguments[0] if arguments and arguments[0] is not None else _inputs_of(keywords)
        if inputs.ndim > 1 and inputs.shape[1] > MAX_DECODE_TOKENS:
            keywords["accel_is_prompt"] = True


def check_outputs(keywords: dict[str, Any], config: Any) -> None:
    if keywords.get("output_attentions") or config.output_attentions:
        raise AccelError("output_attentions is not supported: accel builds no attention matrix")


class PagedForward(_Stock):
    """Mixed into the stock base model's class."""

    _accel: Runtime

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        stock, runtime = super().forward, self._accel
        if arguments:
            names = inspect.signature(stock).parameters
            keywords = dict(zip(names, arguments, strict=False)) | keywords
        check_outputs(keywords, self.config)
        inputs = _inputs_of(keywords)
        if inputs.ndim < 2 or 0 in inputs.shape:
            raise AccelError("the input must be [batch, tokens], with at least one token")
        rows, columns = inputs.shape[:2]
        if keywords.get("inputs_embeds") is not None:
            keywords["inputs_embeds"] = keywords["inputs_embeds"].to(self.dtype)

        cache = self._cache_for(keywords)
        real = _real_columns(keywords.get("attention_mask"), rows, columns, cache)
        ragged = keywords.pop("accel_counts", None)
        counts = ragged or ([columns] * rows if real is None else real.sum(1).tolist())
        is_prompt = keywords.pop("accel_is_prompt", False) or cache.is_prefilling
        cache.store.check_batch(counts)
        # A model with RoPE may generate past its context, as in transformers.
        if is_prompt or max(counts) > MAX_DECODE_TOKENS or runtime.model_spec.model_type == "gpt2":
            lengths = zip(cache.store.lengths or [0] * len(counts), counts, strict=True)
            runtime.check_context(max(map(sum, lengths)))
        if keywords.get("position_ids") is None:
            positions = torch.arange(columns, device=inputs.device) + cache.get_seq_length()
            keywords["position_ids"] = positions[None]
        cache.log.write(cache.store.lengths, counts, *tokens_of(self, keywords, real))

        real = None if real is None else real.to(runtime.device)
        mode: Mode = "decode"
        chunk, mode = (counts, mode) if ragged else cache.store.next_chunk(counts, is_prompt)
        whole = ForwardBatch(cache, rows, columns, real, keywords.pop("accel_observer", None), mode)
        keywords["attention_mask"] = _NO_MASK
        if chunk == counts:
            output = _run_batch(stock, whole, counts, keywords)
        else:
            with cache.all_or_nothing():
                output = _in_chunks(stock, whole, counts, is_prompt, keywords)
        cache.add_columns(0 if ragged else columns, real)
        if collector := collector_of(runtime):
            collector.count_pass(cache)
        return output

    def _cache_for(self, keywords: dict[str, Any]) -> PagedCache:
        given = [keywords.pop(name, None) for name in ("cache", "past_key_values")]
        cache = next((item for item in given if item is not None), None)
        if cache is None:
            _refuse_packed_sequences(keywords)
            cache, wanted = self._accel.empty_cache(), keywords.get("use_cache")
            if not (self.config.use_cache if wanted is None else wanted):
                return cache
        keywords[CACHE_KEYWORD] = self._accel.checked(cache)
        return cache


def _inputs_of(keywords: dict[str, Any]) -> torch.Tensor:
    inputs = keywords.get("input_ids")
    inputs = keywords.get("inputs_embeds") if inputs is None else inputs
    if not isinstance(inputs, torch.Tensor):
        raise AccelError("give input_ids or inputs_embeds, as a tensor")
    return inputs


def _run_batch(
    stock: Callable[..., Any],
    batch: ForwardBatch,
    counts: list[int],
    keywords: dict[str, Any],
    is_last_chunk: bool = True,
) -> Any:
    """Makes room for `counts` tokens in the store, runs the layers, and commits the tokens."""
    try:
        batch.cache.store.begin(counts, batch.mode)
    except NoRoomError as error:
        raise AccelError(str(error)) from error
    output = stock(**keywords, accel_batch=batch)
    batch.cache.store.commit(is_last_chunk)
    return output


def _in_chunks(
    stock: Callable[..., Any],
    whole: ForwardBatch,
    counts: list[int],
    is_prompt: bool,
    keywords: dict[str, Any],
) -> Any:
    """Splits the input into the chunks that the store asks for, and joins their outputs."""
    cache, store, shape = whole.cache, whole.cache.store, (whole.rows, whole.columns)
    inputs = {
        name: keywords[name].expand(whole.rows, *keywords[name].shape[1:]).flatten(0, 1)
        for name in _PER_TOKEN_INPUTS
        if keywords.get(name) is not None
    }
    cells = torch.arange(whole.rows * whole.columns, device=store.device)
    cells = cells if whole.real is None else cells[whole.real.flatten()]
    starts, left = [0, *itertools.accumulate(counts)][:-1], counts
    wants_tuple, keywords["return_dict"] = keywords.get("return_dict") is False, True
    gathered: dict[tuple[str, int], torch.Tensor] = {}
    while any(left):
        chunk, mode = store.next_chunk(left, is_prompt)
        own = torch.cat([cells[at : at + n] for at, n in zip(starts, chunk, strict=True)])
        left = [n - taken for n, taken in zip(left, chunk, strict=True)]
        starts = [at + taken for at, taken in zip(starts, chunk, strict=True)]
        batch = ForwardBatch(cache, 1, len(own), None, whole.observer, mode)
        own_inputs = {name: x[own][None] for name, x in inputs.items()}
        output = _run_batch(stock, batch, chunk, keywords | own_inputs, not any(left))
        for key, part in _per_token_outputs(output).items():
            if key not in gathered:
                gathered[key] = part.new_zeros(shape[0] * shape[1], part.shape[-1])
            gathered[key][own] = part.flatten(0, -2)

    def joined(name: str, index: int, last: torch.Tensor | None) -> torch.Tensor | None:
        if last is None:
            return None
        return gathered[name, index].unflatten(0, shape if last.ndim == 3 else (-1,))

    output.last_hidden_state = joined("last_hidden_state", 0, output.last_hidden_state)
    for name in _PER_LAYER_OUTPUTS:
        if parts := output.get(name):
            output[name] = tuple(joined(name, *numbered) for numbered in enumerate(parts))
    return output.to_tuple() if wants_tuple else output


def _per_token_outputs(output: Any) -> dict[tuple[str, int], torch.Tensor]:
    return {("last_hidden_state", 0): output.last_hidden_state} | {
        (name, index): part
        for name in _PER_LAYER_OUTPUTS
        for index, part in enumerate(output.get(name) or ())
        if part is not None
    }


def _real_columns(mask: Any, rows: int, columns: int, cache: PagedCache) -> torch.Tensor | None:
    seen = cache.get_seq_length()
    if mask is None:
        return None
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
        raise AccelError("attention_mask must be a 2D padding mask; custom masks are not supported")
    if mask.shape not in ((rows, seen + columns), (rows, columns)):
        raise AccelError(
            f"attention_mask is {tuple(mask.shape)}, where {seen} cached and {columns} new tokens "
            f"need {(rows, seen + columns)}"
        )
    if mask.shape[1] > columns:
        cache.follow_mask(mask[:, :seen].bool())
    real = mask[:, -columns:].bool()
    return None if real.all() else real


def _refuse_packed_sequences(keywords: dict[str, Any]) -> None:
    """Transformers reads positions that start again, without a mask, as separate documents."""
    positions = keywords.get("position_ids")
    if (
        positions is not None
        and keywords.get("attention_mask") is None
        and (positions.diff() < 1).any()
    ):
        raise AccelError("several sequences packed into one row are not supported; pad a batch")
