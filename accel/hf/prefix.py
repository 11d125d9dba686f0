"""Truncates a reused cache to the prefix that it shares with the prompt of a `generate`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from accel.errors import AccelError, warn
from accel.hf.cache import PagedCache
from accel.hf.token_log import hashes_of, tokens_of
from accel.probe.configs import fixed_rope_length, is_longrope


def continues(prompt: torch.Tensor, config: Any, inputs: Mapping[str, Any]) -> int:
    """How many cached columns the mask has before `prompt`, which then holds only new ids."""
    given = prompt if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]
    mask = inputs.get("attention_mask")
    # Transformers drops a mask without padding, and records its length.
    columns = getattr(config, "_mask_length", 0) if mask is None else mask.shape[1]
    return max(0, int(columns - given.shape[1]))


def reuse_prefix(
    model: Any, cache: PagedCache, prompt: torch.Tensor, config: Any, inputs: Mapping[str, Any]
) -> None:
    """Leaves each row of `prompt` `[batch, columns]` its cached prefix, short of the last column.

    `config` and `inputs` are transformers' generation config and model arguments. An error leaves
    the cache unchanged.
    """
    if skipped := continues(prompt, config, inputs):
        if inputs.get("inputs_embeds") is not None:
            raise AccelError("inputs_embeds must stand for the whole text, as attention_mask does")
        _continue(cache, len(prompt), skipped)
        return
    if not cache.get_seq_length():
        cache.reset()
        return
    real, wanted = _prompt_tokens(model, prompt, inputs)
    model._accel.check_context(int(real.sum(1).max()))
    held = [cache.log.read(row, length) for row, length in enumerate(cache.store.lengths)]
    if any((row[0] < 0).any() for row in (*wanted, *held)):
        wanted, held = ([_as_hashes(model, row) for row in rows] for rows in (wanted, held))
    matches = [_best_match(row, held, n * len(held) // len(wanted)) for n, row in enumerate(wanted)]
    sources, shared = zip(*matches, strict=True)
    if cache.composition and min(shared) < cache.composition.joined:
        # Another prompt did not ask for a lossy prefix, nor for its adapters.
        warn("the prompt does not begin with all of the cache's documents, so they are not used")
        shared = tuple(min(count, cache.composition.exact) for count in shared)

    # Transformers reads whole columns, so all rows roll back to the first that any row lacks.
    before = np.pad(real.cumsum(1), ((0, 0), (1, 0)))
    columns = min(_last_column(before, np.array(shared)), real.shape[1] - 1)

    def can_truncate(columns: int) -> bool:
        return all(map(cache.can_truncate, sources, before[:, columns].tolist()))

    # The residual window may have moved on. Reading its tokens again puts them back.
    window_starts = np.maximum(before[:, -1] - cache.store.recent, 0)
    is_whole = window_starts >= [cache.store.residual_start(source) for source in sources]
    earlier = min(columns, _last_column(before, np.where(is_whole, before[:, -1], window_starts)))
    columns = earlier if can_truncate(earlier) else columns

    # LongRoPE turns all keys in another way once the text has passed this length.
    stock = model._accel.anatomy.config
    switch = fixed_rope_length(stock) if is_longrope(stock) else None
    is_stale = switch and columns <= switch < max(cache.get_seq_length(), real.shape[1])
    if (
        is_stale
        or not before[:, columns].any()
        or (cache.is_disposable and not can_truncate(columns))
    ):
        cache.reset()
    elif can_truncate(columns):
        cache.keep(sources, real[:, :columns])
    elif cache.states:
        warn("the whole prompt is read again: a recurrent layer cannot go back to where it differs")
        cache.reset()
    elif cache.composition and cache.composition.least:
        warn("the whole prompt is read again: a memory cannot go back into what it has recalled")
        cache.reset()
    else:
        cause = "eviction" if cache.evicting else "a sliding window"
        raise AccelError(
            f"the prompt needs the cache cut back to {columns} of its {cache.get_seq_length()} "
            f"tokens, and {cause} has dropped some that it would need there; "
            "call cache.reset() to read the whole prompt"
        )


def _continue(cache: PagedCache, rows: int, skipped: int) -> None:
    if skipped != cache.get_seq_length():
        raise AccelError(
            f"attention_mask has {skipped} columns before the ids, and the cache holds "
            f"{cache.get_seq_length()}; give the ids of the whole text"
        )
    if rows != cache.batch_size and rows % cache.batch_size == 0:
        cache.batch_repeat_interleave(rows // cache.batch_size)


def _prompt_tokens(
    model: Any, prompt: torch.Tensor, inputs: Mapping[str, Any]
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Bool `[batch, columns]`, false on padding, and each row's ids and positions `[2, tokens]`."""
    given = inputs.get("inputs_embeds")
    shape = (prompt if given is None else given).shape[:2]
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if mask is not None and mask.shape != shape:
        raise AccelError(f"attention_mask is {tuple(mask.shape)}, and the prompt {tuple(shape)}")
    real = prompt.new_ones(shape, dtype=torch.bool) if mask is None else mask.bool()
    if positions is None:
        positions = torch.arange(shape[1], device=real.device)[None]
    positions = positions[:, -shape[1] :]
    tokens = tokens_of(model, {**inputs, "input_ids": prompt, "position_ids": positions}, real)
    shown = real.cpu().numpy()
    return shown, np.split(tokens.long().cpu().numpy(), shown.sum(1).cumsum()[:-1], 1)


def _as_hashes(model: Any, tokens: np.ndarray) -> np.ndarray:
    """`tokens` `[2, n]` with each id as the hash of its embedding."""
    hashed, is_id = tokens.copy(), tokens[0] >= 0
    if is_id.any():
        ids = torch.from_numpy(tokens[0, is_id]).to(model.device)
        hashed[0, is_id] = hashes_of(model.get_input_embeddings()(ids)).cpu().numpy()
    return hashed


def _best_match(wanted: np.ndarray, held: list[np.ndarray], likely: int) -> tuple[int, int]:
    """The cached row that shares the longest prefix with `wanted` `[2, n]`, and its length."""

    def shared(row: np.ndarray) -> int:
        count = min(row.shape[1], wanted.shape[1])
        differs = (row[:, :count] != wanted[:, :count]).any(0)
        return int(differs.argmax()) if differs.any() else count

    if (count := shared(held[likely])) == held[likely].shape[1]:
        return likely, count
    counts = list(map(shared, held))
    return (likely, count) if count == max(counts) else (counts.index(max(counts)), max(counts))


def _last_column(before: np.ndarray, most: np.ndarray) -> int:
    """The last column with at most `most` `[batch]` real tokens before it, in every row."""
    return int((before <= most[:, None]).sum(1).min()) - 1
