"""Picks the target's tokens for all of a pass's slots at once, without waiting for the device."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from accel.hf import processors
from drafters.verify import Sampler
from quant.transfers import upload


class BatchPicker:
    """For logits processors that `processors.may_run_ahead`. `prompt` is `[batch, columns]`.

    Each slot is processed as if the draft before it were right. If it is not, the slot is not used.

    Attributes:
        reads_ids: whether a processor reads a slot's history. There is room for one chain's.
    """

    def __init__(self, prompt: torch.Tensor, logits_processors: Any, sampler: Sampler) -> None:
        self._processors = [(x, processors.grouping_of(x)) for x in logits_processors]
        self._sampler = sampler
        self.reads_ids = any(map(processors.reads_ids, logits_processors))
        self._ids, self._start = prompt.to(torch.long, copy=True), prompt.shape[1]

    def pick(
        self,
        logits: torch.Tensor,
        blocks: Mapping[int, Sequence[int]],
        depths: Mapping[int, Sequence[int]],
        written: Sequence[int],
        futures: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The tokens `[slots]` and the processed scores, for `logits` `[slots, vocabulary]`.

        Args:
            blocks: each row's inputs, as `forward_ragged` takes them with `futures` `[n]`.
            depths: those of each row's slots.
            written: how many tokens each row has written. The last one starts its block.
        """
        rows = [row for row, block in blocks.items() for _ in block]
        steps = [written[row] + depth for row in blocks for depth in depths[row]]
        lengths = [self._start + step for step in steps]
        if (missing := max(lengths) - self._ids.shape[1]) > 0:
            self._ids = F.pad(self._ids, (0, missing + max(256, *steps)))
        if self.reads_ids and min(steps):
            tokens = [token for block in blocks.values() for token in block]
            owners, ends, inputs = upload([rows, lengths, tokens], logits.device)
            if futures is not None:
                inputs = inputs.where(inputs >= 0, futures[(~inputs).clamp(min=0)])
            self._ids[owners, ends - 1] = inputs
        scores = logits.float()
        for processor, group_of in self._processors:
            groups = defaultdict(list)
            for slot, length in enumerate(lengths):
                groups[group_of(length)].append(slot)
            scores = self._apply(processor, [*groups.values()], scores, rows, lengths)
        return self._sampler.pick_all(rows, steps, scores), scores

    def _apply(
        self,
        processor: Any,
        groups: list[list[int]],
        scores: torch.Tensor,
        rows: list[int],
        lengths: list[int],
    ) -> torch.Tensor:
        if len(groups) == 1:
            return self._call(processor, scores, rows, lengths)
        processed = torch.empty_like(scores)
        for slots in groups:
            own = [rows[slot] for slot in slots], [lengths[slot] for slot in slots]
            at = upload(slots, scores.device)
            processed[at] = self._call(processor, scores[at], *own)
        return processed

    def _call(
        self, processor: Any, scores: torch.Tensor, rows: list[int], lengths: list[int]
    ) -> torch.Tensor:
        ids = self._ids[:1, : max(lengths)].expand(len(rows), -1)
        if processors.reads_ids(processor):
            owners, ends = upload([rows, lengths], scores.device)
            # A shorter history is padded with its last token.
            columns = torch.arange(ids.shape[1], device=ids.device).minimum(ends[:, None] - 1)
            ids = self._ids[owners[:, None], columns]
            processor = processors.for_rows(processor, owners)
        processed: torch.Tensor = processor(ids, scores)
        return processed
