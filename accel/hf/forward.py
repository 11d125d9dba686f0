"""The base model's forward, on our cache.

It builds a `ForwardBatch`, which reaches our layers as `accel_batch`. Extra keywords:

- `accel_counts`: the input is one ragged row, with this many new tokens of each cached sequence.
- `accel_is_prompt`: only the last logits are used, so the new tokens may attend to each other
  unquantized. Any other input goes through the cache as it would in decoding.
- `accel_observer`: an `Observer`.
"""

import inspect
from collections.abc import Callable, Sequence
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

# Transformers passes a 4D mask through, so this empty one stops it from building a causal mask.
_NO_MASK = torch.empty(0, 0, 0, 0, device="cpu")
PER_TOKEN_INPUTS = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")
_PER_LAYER_OUTPUTS = ("hidden_states", "router_logits")

_Stock: Any = object


def mark_prompt(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """A pre-hook on the causal LM, since the base model never sees `logits_to_keep`."""
    kept = keywords.get("logits_to_keep")
    if type(kept) is int and kept == 1:
        inputs = arguments[0] if arguments and arguments[0] is not None else _inputs_of(keywords)
        if inputs.ndim > 1 and inputs.shape[1] > MAX_DECODE_TOKENS:
            keywords["accel_is_prompt"] = True


def check_outputs(keywords: dict[str, Any], config: Any) -> None:
    if keywords.get("output_attentions") or config.output_attentions:
        raise AccelError("output_attentions is not supported: accel builds no attention matrix")


def forward_ragged(
    model: Any, cache: PagedCache, rows: Sequence[Sequence[int]], starts: Sequence[int], **more: Any
) -> Any:
    """Runs each cached sequence's new tokens, from position `starts[row]`, without padding."""
    ids = [token for row in rows for token in row]
    positions = [at + n for row, at in zip(rows, starts, strict=True) for n in range(len(row))]
    both = torch.tensor([[ids], [positions]], device=model.device)
    more |= {CACHE_KEYWORD: cache, "accel_counts": [len(row) for row in rows]}
    return model(input_ids=both[0], position_ids=both[1], **more)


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
        for name in PER_TOKEN_INPUTS
        if keywords.get(name) is not None
    }
    cells = torch.arange(whole.rows * whole.columns, device=store.device)
    cells = cells if whole.real is None else cells[whole.real.flatten()]
    pending, left = list(cells.split(counts)), counts
    wants_tuple, keywords["return_dict"] = keywords.get("return_dict") is False, True
    buffers: dict[tuple[str, int], torch.Tensor] = {}

    def join(key: tuple[str, int], part: torch.Tensor | None, at: torch.Tensor) -> Any:
        """Writes a chunk's output into the buffer for the whole input, and returns that."""
        if part is None:
            return None
        if key not in buffers:
            buffers[key] = part.new_zeros(whole.rows * whole.columns, part.shape[-1])
        buffers[key][at] = part.flatten(0, -2)
        return buffers[key].unflatten(0, shape if part.ndim == 3 else (-1,))

    while any(left):
        chunk, mode = store.next_chunk(left, is_prompt)
        at = torch.cat([row[:n] for row, n in zip(pending, chunk, strict=True)])
        pending = [row[n:] for row, n in zip(pending, chunk, strict=True)]
        left = [len(row) for row in pending]
        batch = ForwardBatch(cache, 1, len(at), None, whole.observer, mode)
        chunk_inputs = {name: x[at][None] for name, x in inputs.items()}
        output = _run_batch(stock, batch, chunk, keywords | chunk_inputs, not any(left))
        output.last_hidden_state = join(("last_hidden_state", 0), output.last_hidden_state, at)
        for name in _PER_LAYER_OUTPUTS:
            if parts := output.get(name):
                output[name] = tuple(join((name, n), part, at) for n, part in enumerate(parts))
    return output.to_tuple() if wants_tuple else output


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
    """Transformers reads positions that restart, without a mask, as separate documents."""
    positions = keywords.get("position_ids")
    has_mask = keywords.get("attention_mask") is not None
    if positions is not None and not has_mask and (positions.diff() < 1).any():
        raise AccelError("several sequences packed into one row are not supported; pad a batch")
