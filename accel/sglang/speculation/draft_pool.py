"""The drafter's KV in our budget. It has a row for each of the target's slots."""

import logging
from typing import Any

from sglang.srt.model_executor import pool_configurator
from sglang.srt.speculative.dflash_utils import dflash_draft_cell_size_per_token

from kvcache.quantization.codecs import PAGE_TOKENS

logger = logging.getLogger(__name__)


def page_bytes(configurator: Any) -> int:
    """What SGLang's drafter holds on this rank for each page of the target. 0 without one."""
    aux = configurator.spec_aux_config
    if aux.draft_model_config is None:
        return 0
    if configurator.spec_algorithm.is_dflash_family():
        return PAGE_TOKENS * int(pool_configurator._dflash_draft_cell_size(configurator))
    # SGLang's own estimate for EAGLE scales the target's bytes, which here are packed.
    token_bytes = dflash_draft_cell_size_per_token(
        draft_model_config=aux.draft_model_config,
        draft_num_layers=aux.draft_kv_num_layers,
        draft_kv_cache_dtype=pool_configurator._eagle_draft_kv_cache_dtype(configurator),
        tp_size=configurator.draft_attn_tp_size,
    )
    return PAGE_TOKENS * int(token_bytes)


def fixed_bytes(configurator: Any) -> int:
    """A windowed DFLASH drafter may hold a ring for each request, and nothing for each page."""
    return int(configurator._dflash_draft_kv_ring_bytes())


def report(result: Any, configurator: Any, **kwargs: Any) -> None:
    """After SGLang has built a runner's pools."""
    if configurator.is_draft_worker:
        held = result.token_to_kv_pool.get_kv_size_bytes()
        total = sum(held) if isinstance(held, tuple) else held
        logger.info("accel: the drafter's KV takes %d of the pool's bytes", total)
