"""SGLang's own pool of recurrent states and its kernels, beside our pages."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.runtime_context import get_context, get_parallel, get_schedule
from sglang.srt.speculative.spec_utils import commit_mamba_states_after_verify

from accel.errors import AccelError, first_line
from accel.sglang import NAME
from accel.sglang.plan import Plan

logger = logging.getLogger(__name__)

_GIB = 1 << 30
# SGLang zeroes all states at the start, where pages take a host's memory only once they are used.
CPU_REQUESTS = 16


def reserve(plan: Plan, original: Callable[..., float], configurator: Any, free: float) -> float:
    """Around SGLang's sizing of the states, which returns how many GiB of `free` are left.

    SGLang gives them a share of all free memory. With `pool_gb`, they get that share beside it.
    """
    # On a CPU, each rank has measured the same host memory.
    ranks = get_parallel().tp_size * get_parallel().dp_size if plan.is_cpu else 1
    offered = free / ranks
    if plan.pool_bytes:
        offered = min(
            offered, plan.pool_bytes / _GIB * (1 + get_schedule().mamba_full_memory_ratio)
        )
    try:
        taken = offered - original(configurator, offered)
        if (
            most := _most_states(plan, configurator)
        ) and most < get_schedule().max_mamba_cache_size:
            get_context().override(NAME, max_mamba_cache_size=most)
            taken = offered - original(configurator, offered)
        requests = configurator.resolve_max_num_reqs(_GIB)
    except RuntimeError as error:
        raise AccelError(
            "there is no room for one request's recurrent states; raise --accel-pool-gb or "
            f"--max-mamba-cache-size ({first_line(error)})"
        ) from error
    logger.info(
        "accel: %d recurrent states take %d bytes beside the pool, enough for %d requests",
        *(get_schedule().max_mamba_cache_size, taken * _GIB, requests),
    )
    return free - ranks * taken


def _most_states(plan: Plan, configurator: Any) -> int | None:
    given = configurator.server_args
    if not plan.is_cpu or plan.pool_bytes or given.max_mamba_cache_size:
        return None
    each: int = configurator._calculate_mamba_ratio()
    return each * (given.max_running_requests or CPU_REQUESTS)


def pass_allow_list(original: Callable[..., Any], runner: Any, attention: Any) -> Any:
    """On Blackwell, SGLang wraps only the backends that it lists. Ours goes as its Triton one."""
    names = ("prefill_attention_backend_str", "decode_attention_backend_str")
    own = [name for name in names if getattr(runner, name) == NAME]
    vars(runner).update(dict.fromkeys(own, "triton"))
    try:
        return original(runner, attention)
    finally:
        vars(runner).update(dict.fromkeys(own, NAME))


def commit(target: Any, batch: Any, counts: torch.Tensor, width: int) -> None:
    """Advance the states by the first `counts` `[requests]` tokens of the verified blocks.

    `batch` must still have the lengths from before the blocks. This does not sync.
    """
    cells = torch.arange(len(counts) * width, dtype=torch.int32, device=counts.device)
    commit_mamba_states_after_verify(target, batch, counts, cells.view(-1, width), width)
