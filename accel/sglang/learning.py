"""Records the running requests for the trainer, and swaps in better drafters between rounds."""

import logging
import zlib
from array import array
from collections.abc import Collection, Sequence
from typing import Any

import torch

from accel.errors import AccelError
from accel.io.drafter_files import DrafterFiles
from accel.runtime import draft_sources
from accel.sglang.blocks import Blocks
from accel.train.online import messages
from accel.train.online.client import TrainerClient
from accel.train.online.job import CONSENT, Job
from drafters.base import Source
from drafters.control.controller import Controller
from drafters.online.recording import Row, row_bytes
from quant.weights import Weight

logger = logging.getLogger(__name__)

HELD_OUT_ONE_IN = 8


class Learning:
    """Runs on the first rank. Requests are keyed by their row in the request pool."""

    def __init__(
        self, job: Job, aux_layers: Sequence[int], tables: tuple[Weight, Weight], config: Any
    ) -> None:
        self._aux_layers, self._tables, self._config = tuple(aux_layers), tables, config
        self._size = (len(aux_layers), tables[1].inputs)
        self._max_rows = max(1, job.server_bytes // row_bytes(*self._size))
        self._rows: dict[int, tuple[Any, Row]] = {}
        self._threads = torch.get_num_threads() if job.serving_device == "cpu" else 0
        self.trainer = TrainerClient(job, messages.pack_tables(*tables), self._load, self._max_rows)
        self.swaps = 0
        if job.start:
            logger.info("accel: learning goes on from the drafter in %s", job.start)

    @property
    def is_recording(self) -> bool:
        return bool(self._rows)

    def share_cores(self) -> None:
        """Leave the trainer its cores: a thread sharing one would stall the rest at barriers."""
        wanted = max(1, self._threads - self.trainer.busy_threads)
        if self._threads and wanted != torch.get_num_threads():
            torch.set_num_threads(wanted)

    def record_prefill(self, batch: Any, features: torch.Tensor) -> None:
        """Record a prefill, with its `features` `[tokens, aux_layers * hidden]`."""
        parts = features.unflatten(1, self._size).split(list(batch.extend_lens))
        for request, start, part in zip(batch.reqs, batch.prefix_lens, parts, strict=True):
            row = request.kv.req_pool_idx
            if row in self._rows:
                known, recorded = self._rows[row]
                if known is not request or recorded.end != start or request.output_ids:
                    self._close(row)
            if row not in self._rows and self._wants(request):
                recorded = Row(*self._size, _is_held_out(request), self.trainer.offer)
                self._rows[row] = (request, recorded)
            if row in self._rows:
                tokens = request.full_untruncated_fill_ids[start : start + len(part)]
                self._rows[row][1].read(start, tokens, part)

    def between_rounds(self, rows: Collection[int], controller: Controller) -> None:
        for row in self._rows.keys() - (rows if self.trainer.is_alive else ()):
            self._close(row)
        if source := self.trainer.take_new_drafter():
            reader = controller.swap(draft_sources.DRAFTER, source)
            # The old drafter's keys and values are useless, so replay the recorded features.
            for row, (_, recorded) in self._rows.items():
                features = recorded.features.to(self._tables[1].data.device, copy=True)
                reader.observe(row, recorded.end - len(features), features)
            self.swaps += 1

    def record_round(
        self,
        rows: Sequence[int],
        blocks: Blocks,
        written: Sequence[Sequence[int]],
        features: torch.Tensor,
        teacher: Sequence[torch.Tensor],
    ) -> None:
        """Record a round: `features` `[tokens, aux_layers * hidden]` and `top_logits(logits)`."""
        features, first = features.unflatten(1, self._size).cpu(), 0
        logits, ids = (part.cpu() for part in teacher)
        for row, anchor, draft, tokens, count in zip(
            rows, blocks.latest, blocks.drafts, written, blocks.input_counts, strict=True
        ):
            if row in self._rows:
                span, rejected = slice(first, first + len(tokens)), len(tokens) <= len(draft)
                recorded = self._rows[row][1]
                recorded.write(anchor, tokens, rejected, features[span], (logits[span], ids[span]))
            first += count

    def _wants(self, request: Any) -> bool:
        given = request.sampling_params.custom_params
        consents = not isinstance(given, dict) or bool(given.get(CONSENT, True))
        return consents and self.trainer.is_alive and len(self._rows) < self._max_rows

    def _close(self, row: int) -> None:
        request, recorded = self._rows.pop(row)
        recorded.close(len(request.origin_input_ids) + len(request.output_ids_through_stop))

    def _load(self, files: DrafterFiles) -> Source:
        files.check_fits(self._config)
        if files.shape.layer_ids != self._aux_layers:
            raise AccelError(f"it reads the layers {files.shape.layer_ids}, not {self._aux_layers}")
        return draft_sources.load_drafter(files, *self._tables)


def _is_held_out(request: Any) -> bool:
    """Hash the prompt, so that a repeated one is never both trained on and held out."""
    return zlib.crc32(array("q", request.origin_input_ids)) % HELD_OUT_ONE_IN == 0
