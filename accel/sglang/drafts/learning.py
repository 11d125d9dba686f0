"""Records the running requests for the trainer, and swaps in better drafters between rounds."""

import functools
import logging
import zlib
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from accel.errors import AccelError
from accel.io.drafter_files import DrafterFiles
from accel.sglang.drafts.drafting import Drafting, Listener, Outcome, rows_of
from accel.train.online import messages
from accel.train.online.client import TrainerClient
from accel.train.online.job import CONSENT, Job
from drafters.base import Source
from drafters.online.recording import CONTEXT_TOKENS, Row, row_bytes
from drafters.train.examples import top_logits
from kvcache.trees import along
from quant.transfers import Download
from quant.weights import Weight

logger = logging.getLogger(__name__)

HELD_OUT_ONE_IN = 8


class _Chunk(NamedTuple):
    """A request's part of a prefill. Only its last `tokens` are kept, which begin at `start`."""

    row: int
    request: Any
    follows: int | None
    start: int
    tokens: Sequence[int]
    features: Download | None


class Learning:
    """Runs on the first rank. Requests are keyed by their row in the request pool.

    A step only starts its copies to the host. They are recorded later, in the order of the steps.
    """

    def __init__(
        self,
        job: Job,
        aux_layers: Sequence[int],
        tables: tuple[Weight, Weight],
        config: Any,
        load: Callable[[DrafterFiles], Source],
    ) -> None:
        self._load_drafter = load
        self._aux_layers, self._tables, self._config = tuple(aux_layers), tables, config
        self._size = (len(aux_layers), tables[1].inputs)
        self._max_rows = max(1, job.server_bytes // row_bytes(*self._size))
        self._rows: dict[int, tuple[Any, Row]] = {}
        self._threads = torch.get_num_threads() if job.serving_device == "cpu" else 0
        self.trainer = TrainerClient(job, messages.pack_tables(*tables), self._load, self._max_rows)
        self.swaps = self._unrecorded_prefills = 0
        if job.start:
            logger.info("accel: learning goes on from the drafter in %s", job.start)

    def share_cores(self) -> None:
        """Leave the trainer its cores: a thread sharing one would stall the rest at barriers."""
        wanted = max(1, self._threads - self.trainer.busy_threads)
        if self._threads and wanted != torch.get_num_threads():
            torch.set_num_threads(wanted)

    def copy_prefill(self, batch: Any, features: torch.Tensor) -> Callable[[], None]:
        """`features` is `[tokens, aux_layers * hidden]`. Returns the work that records them."""
        parts, chunks = features.unflatten(1, self._size).split(list(batch.extend_lens)), []
        for row, request, start, part in zip(
            rows_of(batch.reqs), batch.reqs, batch.prefix_lens, parts, strict=True
        ):
            end, kept = start + len(part), part[-CONTEXT_TOKENS:]
            tokens = request.full_untruncated_fill_ids[end - len(kept) : end]
            copy = Download(kept) if self._wants(request) else None
            follows = None if request.output_ids else start
            chunks.append(_Chunk(row, request, follows, end - len(kept), tokens, copy))
        self._unrecorded_prefills += 1
        return functools.partial(self._record_prefill, chunks)

    def between_rounds(self, rows: Collection[int], drafting: Drafting[Any]) -> None:
        drafting.later(functools.partial(self._keep_only, rows))
        if source := self.trainer.take_new_drafter():
            # The old drafter's keys and values are useless, so replay the recorded features.
            drafting.swap(source, functools.partial(self._recorded_features, rows))
            self.swaps += 1

    def copy_round(self, features: torch.Tensor, logits: torch.Tensor) -> list[Listener]:
        """Takes `[tokens, aux_layers * hidden]` and `[tokens, vocabulary]`."""
        if not (self._rows or self._unrecorded_prefills):
            return []
        parts = (features.unflatten(1, self._size), *top_logits(logits))
        return [functools.partial(self._record_round, [Download(part) for part in parts])]

    def _record_prefill(self, chunks: Sequence[_Chunk]) -> None:
        self._unrecorded_prefills -= 1
        for row, request, follows, start, tokens, features in chunks:
            if row in self._rows:
                known, recorded = self._rows[row]
                if known is not request or recorded.end != follows or not features:
                    self._close(row)
            if features and row not in self._rows and len(self._rows) < self._max_rows:
                recorded = Row(*self._size, _is_held_out(request), self.trainer.offer)
                self._rows[row] = (request, recorded)
            if features and row in self._rows:
                self._rows[row][1].read(start, tokens, features.tensor())

    def _record_round(self, copies: Sequence[Download], outcome: Outcome) -> None:
        tensors, first = [copy.tensor() for copy in copies], 0
        for row, anchor, drafted, inputs, tokens, path in zip(*outcome, strict=True):
            if row in self._rows:
                features, logits, ids = (along(x[first:], path) for x in tensors)
                rejected = len(tokens) <= drafted
                self._rows[row][1].write(anchor, tokens, rejected, features, (logits, ids))
            first += inputs

    def _recorded_features(self, rows: Collection[int]) -> Iterator[tuple[int, int, torch.Tensor]]:
        for row in self._rows.keys() & rows:
            recorded = self._rows[row][1]
            features = recorded.features.to(self._tables[1].data.device, copy=True)
            yield row, recorded.end - len(features), features

    def _keep_only(self, rows: Collection[int]) -> None:
        for row in self._rows.keys() - (rows if self.trainer.is_alive else ()):
            self._close(row)

    def _wants(self, request: Any) -> bool:
        given = request.sampling_params.custom_params
        consents = not isinstance(given, dict) or bool(given.get(CONSENT, True))
        # An image's tokens are hashes, which no table has a row for.
        is_text = max(request.origin_input_ids) < self._tables[0].outputs
        return consents and is_text and self.trainer.is_alive

    def _close(self, row: int) -> None:
        request, recorded = self._rows.pop(row)
        recorded.close(len(request.origin_input_ids) + len(request.output_ids_through_stop))

    def _load(self, files: DrafterFiles) -> Source:
        files.check_fits(self._config)
        if files.shape.layer_ids != self._aux_layers:
            raise AccelError(f"it reads the layers {files.shape.layer_ids}, not {self._aux_layers}")
        return self._load_drafter(files)


def _is_held_out(request: Any) -> bool:
    """Hash the prompt, so that a repeated one is never both trained on and held out."""
    return zlib.crc32(array("q", request.origin_input_ids)) % HELD_OUT_ONE_IN == 0
