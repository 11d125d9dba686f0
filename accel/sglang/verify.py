"""Verifies drafts with `drafters.verify`, against the tokens that SGLang's sampler chooses."""

from dataclasses import replace
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.sampling.host_verify_tree import HostVerifyTree
from sglang.srt.sampling.verify_accept import BlockAccept
from sglang.srt.sampling.verify_rows import VerifyRows

from accel.sglang.blocks import Blocks
from drafters.verify import accept

_PER_REQUEST = ("temperatures", "top_ps", "top_ks", "min_ps", "sampling_seeds")


def verify_drafts(target: Any, batch: Any, blocks: Blocks, output: Any) -> Any:
    """Return SGLang's `BlockAccept`, and update its penalties. Log-probabilities go to `output`."""
    pipeline = target.model_runner.sampling_pipeline
    step = pipeline.bind_verify(batch, VerifyRows.block(blocks.tokens, blocks.positions))
    logits, sampling = output.next_token_logits, batch.sampling_info
    # Penalties, grammars and log-probabilities work on the grid; without them it need not be made.
    if blocks.is_padded or sampling.facts.edits_logits or batch.return_logprob:
        output.next_token_logits = blocks.as_grid(logits)
        tree = HostVerifyTree.from_block(blocks.tokens) if step.needs_host_tree else None
        logits, sampling = step.adjust(output, host_tree=tree, barrier=target.sampling_barrier)
        logits = logits[blocks.cells]
    chosen = _choose(pipeline.sampler, logits, sampling, blocks)

    runs, first = [], 0
    for draft in blocks.drafts:
        runs.append(list(accept(draft, chosen[first : first + len(draft) + 1].__getitem__)))
        first += len(draft) + 1
    tokens = blocks.tokens.new_tensor([run + [0] * (blocks.width - len(run)) for run in runs])
    counts = torch.tensor([len(run) for run in runs], dtype=torch.int32, device=tokens.device)
    accepted = BlockAccept(
        tokens=tokens,
        accept_lens=counts,
        num_correct_drafts=counts - 1,
        bonus_tokens=tokens.new_tensor([run[-1] for run in runs]),
        new_seq_lens=batch.seq_lens + counts,
    )
    return step.commit(accepted, logits_output=output)


def _choose(sampler: Any, logits: torch.Tensor, sampling: Any, blocks: Blocks) -> list[int]:
    """Sample the target's next token at each real position, from `[tokens, vocabulary]`."""
    if not sampling.facts.all_greedy:
        owners = blocks.cells // blocks.width
        given = {name: getattr(sampling, name) for name in _PER_REQUEST}
        sampling = replace(sampling, **{k: v[owners] for k, v in given.items() if v is not None})
    output = LogitsProcessorOutput(next_token_logits=logits)
    positions = blocks.positions.take(blocks.cells)
    return sampler(output, sampling, False, [], [], positions).tolist()
