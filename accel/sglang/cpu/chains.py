"""SGLang's chains of drafts on a CPU, where it has no kernels to lay them out or to sample.

SGLang's sampler draws the target's token at each position, and a draft is accepted if it is that
token. So the output has the target's distribution whatever the drafter proposes.
"""

import functools
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.layers.sampler import create_sampler

from accel.sglang.cpu.fallbacks import block_slots
from accel.sglang.sampling import for_slots

_sampler = functools.cache(create_sampler)


def sample_block(worker: Any, **kwargs: Any) -> tuple[tuple[Any], dict[str, Any]] | None:
    """Before DFLASH's `_accept_block`, which compares the drafts with `target_predict`."""
    if kwargs["sampling_info"].facts.all_greedy:
        return None
    positions = kwargs["prefix_lens"][:, None] + torch.arange(worker.block_size)
    chosen = _choose(kwargs["next_token_logits"], kwargs["sampling_info"], positions)
    return (worker,), kwargs | {"target_predict": chosen}


def accept_chain(
    chain: Any, batch: Any, output: Any, logits: torch.Tensor, sampling: Any, **kwargs: Any
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """EAGLE's verification, for `logits` `[requests * width, vocabulary]`.

    Returns:
        The target's tokens `[requests * width]`, how many of each request's are kept `[requests]`,
        and the indices of those `[requests, width]`, followed by -1.
    """
    drafts = chain.draft_token.view(-1, chain.draft_token_num)
    chosen = _choose(logits, sampling, chain.positions.view_as(drafts))
    counts = 1 + (drafts[:, 1:] == chosen[:, :-1]).cumprod(1).sum(1)
    indices = torch.arange(drafts.numel()).view_as(drafts)
    kept = indices.where(torch.arange(drafts.shape[1]) < counts[:, None], -1)
    return chosen.flatten().int(), counts.int(), kept.int()


def lay_out(
    latest: torch.Tensor,
    parents: Any,
    ranks: Any,
    drafts: torch.Tensor,
    lengths: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> tuple[torch.Tensor | None, ...]:
    """A chain as SGLang's tree: no mask, then positions, nodes, children, siblings and tokens.

    `latest` and `lengths` are `[requests]`, and `drafts` is `[requests, steps]`.
    """
    tokens = torch.cat((latest[:, None], drafts), 1)
    depths = torch.arange(tokens.shape[1]).expand_as(tokens)
    nodes = torch.arange(tokens.numel()).view_as(tokens)
    children = (depths + 1).where(depths < drafts.shape[1], -1)
    positions = (lengths[:, None] + depths).flatten()
    return None, positions, nodes, children, torch.full_like(nodes, -1), tokens.flatten()


def fill_slots(
    rows: torch.Tensor,
    slots: torch.Tensor,
    lengths: torch.Tensor,
    out: torch.Tensor,
    topk: int,
    width: int,
    **kwargs: Any,
) -> None:
    """Write each request's next slots, from `slots` `[all rows, positions]`, to `out`."""
    out.copy_(block_slots(rows, slots, lengths, width))


def fill_latest(kept: torch.Tensor, counts: torch.Tensor, out: torch.Tensor, *args: Any) -> None:
    """Write the last of each row's `counts` tokens in `kept` `[requests, width]` to `out`."""
    out.copy_(kept[torch.arange(len(kept)), counts - 1])


def refuse_masks(request: Any, algorithm: Any) -> str:
    return "return_sampling_mask does not go with SGLang's speculation on a CPU"


def _choose(logits: torch.Tensor, sampling: Any, positions: torch.Tensor) -> torch.Tensor:
    """The target's token after each of `positions` `[requests, width]`."""
    if sampling.facts.all_greedy:
        return logits.argmax(1).view_as(positions)
    each = for_slots(sampling, torch.arange(positions.numel()) // positions.shape[1])
    # The sampler overwrites the logits, and log-probabilities are taken from them later.
    output = LogitsProcessorOutput(next_token_logits=logits.clone())
    chosen = _sampler()(output, each, False, [], [], positions.flatten())
    return chosen.long().view_as(positions)
