"""Verifies drafts against the tokens that SGLang's sampler chooses."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.sampling.host_verify_tree import HostVerifyTree
from sglang.srt.sampling.verify_accept import BlockAccept
from sglang.srt.sampling.verify_rows import VerifyRows

from accel.sglang.drafts.blocks import Blocks, Grid
from accel.sglang.sampling import for_slots


def needs_grid(batch: Any) -> bool:
    """Penalties, grammars and log-probabilities work on padded chains."""
    return bool(batch.sampling_info.facts.edits_logits or batch.return_logprob)


class Verification:
    """Made before the target's pass is launched, so that a grammar can work while it runs."""

    def __init__(self, target: Any, batch: Any, blocks: Blocks | Grid) -> None:
        self._target, self._batch, self._blocks = target, batch, blocks
        self._pipeline = target.model_runner.sampling_pipeline
        rows = VerifyRows.block(blocks.tokens, blocks.positions)
        self._step = step = self._pipeline.bind_verify(batch, rows)
        self._tree = HostVerifyTree.from_block(blocks.tokens) if step.needs_host_tree else None

    def accept(self, output: Any, trusting: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        """Return SGLang's `BlockAccept`, and update penalties. Log-probabilities go to `output`.

        `trusting` is `Round.trusting`.
        """
        batch, blocks, barrier = self._batch, self._blocks, self._target.sampling_barrier
        logits, sampling = output.next_token_logits, batch.sampling_info
        is_grid = isinstance(blocks, Grid)
        if is_grid or needs_grid(batch):
            output.next_token_logits = blocks.as_grid(logits)
            logits, sampling = self._step.adjust(output, host_tree=self._tree, barrier=barrier)
            logits = blocks.sampled(logits)
            # The sampler overwrites its input, from which log-probabilities are still to be taken.
            if batch.return_logprob and is_grid:
                logits = logits.clone()
        tokens, counts, bonus = blocks.accept(self._choose(trusting(logits), sampling))
        accepted = BlockAccept(
            tokens=tokens,
            accept_lens=counts,
            num_correct_drafts=counts - 1,
            bonus_tokens=bonus,
            new_seq_lens=batch.seq_lens + counts,
        )
        return self._step.commit(accepted, logits_output=output)

    def _choose(self, logits: torch.Tensor, sampling: Any) -> torch.Tensor:
        """Sample the target's next token `[n]` at each position, from `[n, vocabulary]`."""
        blocks = self._blocks
        if not sampling.facts.all_greedy and blocks.width > 1:
            cells = torch.arange(blocks.tokens.numel(), device=logits.device)
            sampling = for_slots(sampling, blocks.sampled(cells) // blocks.width)
        output = LogitsProcessorOutput(next_token_logits=logits)
        positions = blocks.sampled(blocks.positions.flatten())
        chosen: torch.Tensor = self._pipeline.sampler(output, sampling, False, [], [], positions)
        return chosen
