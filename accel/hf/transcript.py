"""The output of a `generate` whose rows advance separately.

Tokens are released a column at a time. So stopping criteria and streamers see exactly what they
would in transformers' own loop, and nothing past a stop.
"""

from typing import Any

import torch
import torch.nn.functional as F
from transformers import EosTokenCriteria, MaxLengthCriteria, MaxTimeCriteria, StopStringCriteria

from quant.transfers import upload

# These run wherever the ids are, so they need not wait for a GPU.
_PORTABLE_CRITERIA = (EosTokenCriteria, MaxLengthCriteria, MaxTimeCriteria, StopStringCriteria)


class Transcript:
    """Steps count from the end of `prompt` `[batch, columns]`. The tokens are kept on the host.

    Attributes:
        written: how many tokens each row has written, not counting the padding after its end.
        released: how many columns the stopping criteria and the streamer have seen.
        ends_are_known: whether a row's own tokens tell where it ends. Otherwise a row that runs
            ahead may be rolled back.
    """

    def __init__(self, prompt: torch.Tensor, criteria: Any, config: Any, streamer: Any) -> None:
        rows, self.start = prompt.shape
        self.written, self.released, self.is_done = [0] * rows, 0, False
        self.ends_are_known = all(
            type(criterion) in (EosTokenCriteria, MaxLengthCriteria) for criterion in criteria
        )
        self.max_steps = (criteria.max_length or 2**62) - self.start
        self._criteria, self._streamer = criteria, streamer
        self._are_portable = all(type(criterion) in _PORTABLE_CRITERIA for criterion in criteria)
        self._ids = prompt.to("cpu", copy=True)
        # Processors and the user's criteria get a copy on the device. Its first columns are final.
        self._copy, self._final_columns = prompt, self.start
        self._is_open, self._has_stopped = [True] * rows, [False] * rows
        self._end_tokens = {
            token
            for criterion in criteria
            if type(criterion) is EosTokenCriteria
            for token in criterion.eos_token_id.view(-1).tolist()
        }
        # Without an end token, transformers lets a stopped row write on until all have stopped.
        self._pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self._pad = int(config._pad_token_tensor) if self._pads else 0
        wanted = {"scores": config.output_scores, "logits": config.output_logits}
        self._records: dict[str, list[torch.Tensor]] = {
            name: [] for name in wanted if wanted[name] and config.return_dict_in_generate
        }

    def is_open(self, row: int) -> bool:
        return self._is_open[row] and not self.is_done

    def row_ids(self, row: int) -> torch.Tensor:
        """`[1, columns]` on the prompt's device: the row so far, with the prompt's padding."""
        return self._on_device(self.start + self.written[row])[row : row + 1]

    def sequences(self) -> torch.Tensor:
        """`[batch, columns]` on the host: what has been released."""
        return self._ids[:, : self.start + self.released]

    def records(self) -> dict[str, tuple[torch.Tensor, ...]]:
        """Each released step's `scores` and `logits` `[batch, vocabulary]`, if asked for."""
        return {name: tuple(steps[: self.released]) for name, steps in self._records.items()}

    def append(
        self, row: int, token: int, logits: torch.Tensor, scores: torch.Tensor, slot: int
    ) -> None:
        """Adds the token of a slot of `logits` and processed `scores` `[slots, vocabulary]`."""
        step = self.written[row]
        if self.start + step == self._ids.shape[1]:
            self._ids = F.pad(self._ids, (0, max(step, 256)), value=self._pad)
        self._ids[row, self.start + step] = token
        for name, steps in self._records.items():
            if step == len(steps):
                steps.append(scores.new_zeros(len(self.written), scores.shape[1]))
            steps[step][row] = (scores if name == "scores" else logits)[slot]
        self.written[row] += 1
        self._is_open[row] = token not in self._end_tokens and step + 1 < self.max_steps
        while not self.is_done and self._column_is_ready():
            self._release()

    def _on_device(self, columns: int) -> torch.Tensor:
        if self._copy.is_cpu:
            return self._ids[:, :columns]
        if missing := self._ids.shape[1] - self._copy.shape[1]:
            self._copy = F.pad(self._copy, (0, missing))
        if (first := self._final_columns) < columns:
            fresh = self._ids[:, first:columns].contiguous()
            self._copy[:, first:columns] = upload(fresh, self._copy.device)
            self._final_columns = min(columns, self.start + self.released)
        return self._copy[:, :columns]

    def _column_is_ready(self) -> bool:
        return max(self.written) > self.released and all(
            count > self.released or not is_open
            for count, is_open in zip(self.written, self._is_open, strict=True)
        )

    def _release(self) -> None:
        self.released += 1
        ids = self.sequences()
        shown = ids if self._are_portable else self._on_device(ids.shape[1])
        stops = self._criteria(shown, self.records().get("scores")).tolist()
        if self._streamer is not None:
            self._streamer.put(ids[:, -1].clone())
        for row, stops_here in enumerate(stops):
            if stops_here and not self._has_stopped[row]:
                self._has_stopped[row] = True
                if self._pads:
                    self._is_open[row], self.written[row] = False, self.released
                    self._ids[row, ids.shape[1] :] = self._pad
        self.is_done = all(self._has_stopped)
