"""The base model's forward, on our cache.

It sets the `ForwardBatch` that our layers read. Extra keywords:

- `accel_is_prompt`: only the last logits are used, so the new tokens may attend to each other
  unquantized. Any other input goes through the cache as it would in decoding.
- `accel_observer`: an `Observer`.
"""

import inspect
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from accel.errors import AccelError
from accel.hf.batch import ForwardBatch
from accel.hf.cache import CACHE_KEYWORD, PagedCache
from accel.hf.runtime import Runtime
from accel.hf.stats import collector_of
from accel.hf.token_log import tokens_of
from accel.probe.configs import fixed_rope_length
from drafters.self_drafting.tide.exits import ExitPass
from kvcache.layer import Mode
from kvcache.quantization.codecs import MAX_DECODE_TOKENS
from kvcache.sparse.memory import NoRoomError
from kvcache.trees import Trees, positions_of
from quant.transfers import upload

_MEDIA = re.compile(r"pixel|image|video|audio|input_features|encoder_|cross_attention_states")
PER_TOKEN_INPUTS = (
    "input_ids",
    "inputs_embeds",
    "position_ids",
    "token_type_ids",
    "mm_token_type_ids",
    "per_layer_inputs",
)
_PER_LAYER_OUTPUTS = ("hidden_states", "router_logits")

_Stock: Any = object


def mark_prompt(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """A pre-hook on the causal LM, since the base model never sees `logits_to_keep`."""
    kept = keywords.get("logits_to_keep")
    if type(kept) is int and kept == 1:
        inputs = arguments[0] if arguments and arguments[0] is not None else _inputs_of(keywords)
        if inputs.ndim > 1 and inputs.shape[1] > MAX_DECODE_TOKENS:
            keywords["accel_is_prompt"] = True


def is_given(value: Any) -> bool:
    """For text alone, a vision wrapper's `generate` passes an empty dictionary of images."""
    return value is not None and not (isinstance(value, dict) and not value)


def check_keywords(keywords: dict[str, Any], config: Any) -> None:
    if media := [name for name, x in keywords.items() if is_given(x) and _MEDIA.search(name)]:
        raise AccelError(
            f"accel runs text alone, without images or other media, and got {media[0]}"
        )
    if keywords.get("is_causal") is False:
        raise AccelError("is_causal=False is not supported: accel's attention is causal")
    if keywords.get("output_attentions") or config.output_attentions:
        raise AccelError("output_attentions is not supported: accel builds no attention matrix")


def forward_ragged(
    model: Any,
    cache: PagedCache,
    rows: Sequence[Sequence[int]],
    starts: Sequence[int],
    are_given: bool = False,
    futures: torch.Tensor | None = None,
    trees: Trees | None = None,
    **more: Any,
) -> Any:
    """Runs each cached sequence's new tokens, from position `starts[row]`, without padding.

    Unless the positions `are_given`, a model that counts them in its own way does so. The id
    `-1 - k` stands for `futures[k]`, a token that only the device has yet. `futures` is `[n]`.
    After `trees`, the caller must `keep_paths`. With `inputs_embeds`, the ids are ignored.
    """
    ids = [token for row in rows for token in row]
    positions = positions_of(starts, [len(row) for row in rows], trees)
    inputs, position_ids = upload([[ids], [positions]], model.device)
    if futures is not None and min(ids) < 0:
        inputs = torch.where(inputs < 0, futures[(~inputs).clamp(min=0)], inputs)
    # Not every model passes its keywords on to its base model.
    cache.ragged, cache.trees = ([len(row) for row in rows], are_given), trees
    more |= {CACHE_KEYWORD: cache} | ({} if "inputs_embeds" in more else {"input_ids": inputs})
    try:
        return model(position_ids=position_ids, **more)
    finally:
        cache.ragged = cache.trees = None


class PagedForward(_Stock):
    """Mixed into the stock base model's class."""

    _accel: Runtime

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        stock, runtime = super().forward, self._accel
        if arguments:
            names = inspect.signature(stock).parameters
            keywords = dict(zip(names, arguments, strict=False)) | keywords
        check_keywords(keywords, self.config)
        inputs = _inputs_of(keywords)
        if inputs.ndim < 2 or 0 in inputs.shape:
            raise AccelError("the input must be [batch, tokens], with at least one token")
        rows, columns = inputs.shape[:2]
        if keywords.get("inputs_embeds") is not None:
            keywords["inputs_embeds"] = keywords["inputs_embeds"].to(self.dtype)

        wants_tuple, keywords["return_dict"] = keywords.get("return_dict") is False, True
        cache, wants_cache = self._cache_for(keywords)
        real = _real_columns(keywords.get("attention_mask"), rows, columns, cache)
        ragged, are_given = cache.ragged or (None, keywords.get("position_ids") is not None)
        counts = ragged or ([columns] * rows if real is None else real.sum(1).tolist())
        is_prompt = keywords.pop("accel_is_prompt", False) or cache.is_prefilling
        cache.store.check_batch(counts)
        # A model with RoPE may generate past its context, as in transformers.
        end = max(map(sum, zip(cache.store.lengths or [0] * len(counts), counts, strict=True)))
        if is_prompt or max(counts) > MAX_DECODE_TOKENS or end > (runtime.anatomy.limit or end):
            runtime.check_context(end)
        keywords["position_ids"] = _positions(keywords, inputs, cache)
        tokens = tokens_of(runtime.model, keywords, real)
        cache.log.write(cache.store.lengths, counts, tokens)
        _set_origins(cache, counts, tokens[1])
        if not are_given and not runtime.anatomy.follows_positions:
            del keywords["position_ids"]

        mode: Mode = "prefill" if is_prompt else "decode"
        chunk, mode = (counts, mode) if ragged else cache.store.next_chunk(counts, is_prompt)
        observer = keywords.pop("accel_observer", None)
        whole = ForwardBatch(
            runtime, cache, rows, columns, real, observer, mode, is_prompt=is_prompt
        )
        keywords["attention_mask"] = None
        is_one_pass = chunk == counts and (runtime.anatomy.follows_positions or not ragged)
        # Gemma 4 leaves the other tokens out of its last layers.
        if not (is_prompt and is_one_pass) or whole.is_watched or cache.aux_layers:
            keywords.pop("logits_to_keep", None)
        if is_one_pass:
            output = _run_batch(stock, whole, counts, keywords, cache.get_seq_length())
        else:
            with cache.all_or_nothing():
                output = _in_chunks(stock, whole, counts, is_prompt, bool(ragged), keywords)
        cache.add_columns(0 if ragged else columns, real)
        if collector := collector_of(runtime):
            collector.count_pass(cache)
        if not wants_cache:
            output = type(output)(**{name: x for name, x in output.items() if x is not cache})
        return output.to_tuple() if wants_tuple else output

    def warn_if_padding_and_no_attention_mask(self, *unused: Any) -> None:
        """The stock forward never gets the mask, and this would read the ids from a GPU."""

    def _cache_for(self, keywords: dict[str, Any]) -> tuple[PagedCache, bool]:
        """The layers always get a cache. The flag says whether the caller does too."""
        given = [keywords.pop(name, None) for name in ("cache", "past_key_values")]
        cache = next((item for item in given if item is not None), None)
        is_wanted = True
        if cache is None:
            _refuse_packed_sequences(keywords)
            cache, wanted = self._accel.empty_cache(), keywords.get("use_cache")
            is_wanted = getattr(self.config, "use_cache", True) if wanted is None else wanted
        keywords[CACHE_KEYWORD], keywords["use_cache"] = self._accel.checked(cache), True
        return cache, is_wanted


def _set_origins(cache: PagedCache, counts: Sequence[int], positions: torch.Tensor) -> None:
    """Reads `positions` `[tokens]` only if a sequence starts here, since that waits for a GPU."""
    if not all(cache.store.lengths or [0]):
        known = [*positions.tolist(), 0]
        cache.store.set_origins([known[at] for at in itertools.accumulate(counts[:-1], initial=0)])


def _positions(keywords: dict[str, Any], inputs: torch.Tensor, cache: PagedCache) -> torch.Tensor:
    """`[batch or 1, columns]`."""
    positions: torch.Tensor | None = keywords.get("position_ids")
    if positions is None:
        return torch.arange(inputs.shape[1], device=inputs.device)[None] + cache.get_seq_length()
    if positions.ndim == 3 and (positions != positions[0]).any():
        raise AccelError(
            "position_ids differ among their axes, as an image's do; accel runs text alone"
        )
    return positions[0] if positions.ndim == 3 else positions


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
    cached_columns: int,
    is_last_chunk: bool = True,
) -> Any:
    """Makes room for `counts` tokens in the store, runs the layers, and commits the tokens."""
    cache = batch.cache
    try:
        cache.store.begin(counts, batch.mode, cache.trees)
    except NoRoomError as error:
        raise AccelError(str(error)) from error
    if cache.states:
        cache.states.begin(len(counts))
    graphs, exits = batch.runtime.graphs, _begin_exits(batch, counts)
    batch.shortcut = exits or cache.shortcut
    if not graphs or (output := graphs.run(stock, batch, keywords)) is None:
        output = batch.run(stock, keywords, cached_columns)
    if exits and (collector := collector_of(batch.runtime)):
        collector.count_exits(exits.skipped, sum(counts))
    if batch.aux_hidden is not None:
        cache.aux_hidden.append(batch.aux_hidden.split(counts))
    cache.store.commit(is_last_chunk)
    if cache.states:
        cache.states.commit(cache.store.lengths)
    return output


def _begin_exits(batch: ForwardBatch, counts: Sequence[int]) -> ExitPass | None:
    """A prompt runs at full depth, and so does calibration."""
    if not (exits := batch.runtime.exits) or batch.is_prompt or batch.observer:
        return None
    return exits.begin(positions_of(batch.cache.store.lengths, counts, batch.cache.trees))


def _in_chunks(
    stock: Callable[..., Any],
    whole: ForwardBatch,
    counts: list[int],
    is_prompt: bool,
    is_ragged: bool,
    keywords: dict[str, Any],
) -> Any:
    """Splits the input into the chunks that the store asks for, and joins their outputs.

    A chunk's sequences share one row, unless the model places tokens by the cache's length.
    """
    cache, store, shape = whole.cache, whole.cache.store, (whole.rows, whole.columns)
    inputs = {
        name: keywords[name].expand(whole.rows, *keywords[name].shape[1:]).flatten(0, 1)
        for name in PER_TOKEN_INPUTS
        if keywords.get(name) is not None
    }
    pending, left = list(whole.real_cells(store.device).split(counts)), counts
    is_joined, columns = whole.runtime.anatomy.follows_positions, cache.get_seq_length()
    is_scaled = "position_ids" in inputs and fixed_rope_length(whole.runtime.anatomy.config)
    last = int(inputs["position_ids"].max()) if is_scaled else None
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
        chunk, mode = (left, whole.mode) if is_ragged else store.next_chunk(left, is_prompt)
        first = 0
        if not is_joined:
            row = next(row for row, count in enumerate(chunk) if count)
            run = pending[row][: chunk[row]]
            # Such a model counts padding too, so a chunk ends before any.
            count = int((run - torch.arange(len(run), device=run.device) == run[0]).sum())
            chunk = [count * (other == row) for other in range(len(chunk))]
            first = cache.columns_of(row) if is_ragged else columns + int(run[0]) % whole.columns
        at = torch.cat([row[:n] for row, n in zip(pending, chunk, strict=True)])
        pending = [row[n:] for row, n in zip(pending, chunk, strict=True)]
        left = [len(row) for row in pending]
        given = (whole.observer, mode, last, is_prompt)
        batch = ForwardBatch(whole.runtime, cache, 1, len(at), None, *given)
        chunk_inputs = {name: x[at][None] for name, x in inputs.items()}
        output = _run_batch(stock, batch, chunk, keywords | chunk_inputs, first, not any(left))
        output.last_hidden_state = join(("last_hidden_state", 0), output.last_hidden_state, at)
        for name in _PER_LAYER_OUTPUTS:
            if parts := output.get(name):
                output[name] = tuple(join((name, n), part, at) for n, part in enumerate(parts))
    return output


def _real_columns(mask: Any, rows: int, columns: int, cache: PagedCache) -> torch.Tensor | None:
    """`[rows, columns]` on the CPU, false on padding, or None if there is none."""
    seen = cache.get_seq_length()
    if mask is None or (cache.is_decoding and seen and not cache.is_prefilling):
        return None
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
        raise AccelError("attention_mask must be a 2D padding mask; custom masks are not supported")
    if mask.shape not in ((rows, seen + columns), (rows, columns)):
        raise AccelError(
            f"attention_mask is {tuple(mask.shape)}, where {seen} cached and {columns} new tokens "
            f"need {(rows, seen + columns)}"
        )
    shown = mask.bool().cpu()
    if mask.shape[1] > columns:
        cache.follow_mask(shown[:, :seen])
    real = shown[:, -columns:]
    return None if real.all() else real


def _refuse_packed_sequences(keywords: dict[str, Any]) -> None:
    """Transformers reads positions that restart, without a mask, as separate documents."""
    positions = keywords.get("position_ids")
    has_mask = keywords.get("attention_mask") is not None
    if positions is not None and not has_mask and (positions.diff() < 1).any():
        raise AccelError("several sequences packed into one row are not supported; pad a batch")
