"""Adapts transformers' assisted decoding to our cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from accel.errors import AccelError
from accel.hf.cache import CACHE_KEYWORD, PagedCache
from accel.hf.forward import PER_TOKEN_INPUTS
from kvcache.quantization.codecs import MAX_DECODE_TOKENS


def check_supported(config: Any, cache: PagedCache) -> None:
    """`config` is transformers' generation config."""
    if getattr(config, "use_mtp", None):
        raise AccelError("use_mtp is not supported; load the model with draft= instead")
    if kind := getattr(config, "speculation_type", None):
        raise AccelError(
            f"speculation_type={kind!r} is not supported; load the model with draft=DRAFTER instead"
        )
    if config.output_hidden_states and config.return_dict_in_generate and cache.get_seq_length():
        raise AccelError("assisted decoding gives output_hidden_states only with an empty cache")
    if config.assistant_early_exit is not None and cache.evicting:
        raise AccelError("assistant_early_exit does not go with evict, which reads every layer")


def limit_candidates(generator: Any, cache: PagedCache, has_embeddings: bool) -> Any:
    """Limits its drafts to what the cache can roll back, so that they never change the output."""
    propose, is_first = generator.get_candidates, True

    def get_candidates(ids: torch.Tensor, **keywords: Any) -> tuple[torch.Tensor, Any]:
        nonlocal is_first
        candidates, logits = propose(ids, **keywords)
        # The first drafts run in the prefill, where they would see the prompt uncompressed,
        # and where a recurrent layer could not undo them.
        is_barred = is_first and (
            has_embeddings or not cache.store.is_lossless or bool(cache.states)
        )
        most = 0 if is_barred else cache.draft_limit(0, MAX_DECODE_TOKENS, candidates.shape[1])
        is_first = False
        logits = logits[:, :most] if most and logits is not None else None
        return candidates[:, : ids.shape[1] + most], logits

    generator.get_candidates = get_candidates
    return generator


@contextmanager
def reading_only_new_tokens(model: Any, cache: PagedCache, prompt_columns: int) -> Iterator[None]:
    """Drops the cached prefix from the first pass, to which transformers gives the whole prompt."""
    unread = prompt_columns - cache.get_seq_length()

    def cut(module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        nonlocal unread
        # Another thread may be decoding with the same model.
        if not unread or keywords.get(CACHE_KEYWORD) is not cache:
            return
        drafts = keywords["logits_to_keep"] - 1
        for name in PER_TOKEN_INPUTS:
            if keywords.get(name) is not None:
                keywords[name] = keywords[name][:, -unread - drafts :]
        keywords["accel_is_prompt"], unread = True, 0

    with model.register_forward_pre_hook(cut, with_kwargs=True):
        yield
